"""Adds up the processes' gradients.

The dense ones travel as one buffer. Of a sparse one only the ids and rows in use travel, as two dense
tensors: NCCL takes no sparse ones, which is why DDP cannot do this.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from fastrec.team import Team

NONE, DENSE = -1, -2  # else a sparse gradient's rows


def exchange(team: Team, parameters: Sequence[Tensor], loss: Tensor, signal: int) -> tuple[Tensor, int]:
    """Also sums `loss`, and gives all the highest `signal`. Shapes are agreed on the host: no GPU waits."""
    own = [NONE if p.grad is None else p.grad._nnz() if p.grad.is_sparse else DENSE for p in parameters]
    signals, *kinds = team.gather(torch.tensor([[signal, *own]]), [1] * team.size).T.tolist()
    dense = []
    for p, kind in zip(parameters, kinds, strict=True):
        if DENSE in kind:
            dense.append(p)
        elif max(kind) != NONE:
            grad, sizes = _sparse_zeros(p) if p.grad is None else p.grad, [max(size, 0) for size in kind]
            ids, rows = (team.gather(x, sizes) for x in (grad._indices()[0], grad._values()))
            p.grad = torch.sparse_coo_tensor(ids[None], rows, p.shape, check_invariants=False)
    grads = [torch.zeros_like(p) if p.grad is None else p.grad.to_dense() for p in dense]
    flat = team.sum_(torch.cat([x.flatten() for x in (*grads, loss)]))
    for p, grad in zip(dense, flat[:-1].split([p.numel() for p in dense]), strict=True):
        p.grad = grad.view_as(p) if p.is_contiguous() else torch.empty_like(p).copy_(grad.view(p.shape))
    return flat[-1], max(signals)


def _sparse_zeros(table: Tensor) -> Tensor:
    return table.new_zeros(1, table.shape[1]).to_sparse(1)
