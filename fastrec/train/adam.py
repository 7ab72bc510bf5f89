"""Adam as one kernel, without torch's Optimizer class around it, and with updates by rows.

The class imports torch's compiler, which takes over a second, and checks its state anew in every step.
"""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.optim.adam import adam

from fastrec.ops.dispatch import launcher, on_cpu, on_triton, watched
from fastrec.ops.self_check import is_verified

BETAS, EPSILON = (0.9, 0.98), 1e-8


class Adam:
    """A table whose first gradient is sparse moves only in the rows that have one.

    It keeps two numbers for a row, the running mean of its squared gradients and that mean's bias, and no
    momentum: three copies of a large table would not fit where one does. Such rows move at `row_pace` times
    the rate. The tables in `dense` get Adam's own step all the same.
    """

    def __init__(
        self, parameters: Iterable[Tensor], lr: float, dense: Iterable[Tensor] = (), row_pace: float = 1
    ) -> None:
        self.parameters, self.lr, self.row_lr = list(parameters), lr, lr * row_pace
        self.dense = {id(p) for p in dense}
        # By the parameter's place: its steps, squares and means, or the two numbers of each row.
        self.state: dict[int, list[Tensor]] = {}

    def start(self, place: int, by_rows: bool) -> list[Tensor]:
        p = self.parameters[place]
        if by_rows:
            self.state[place] = [p.new_zeros(len(p), 2)]
        else:
            steps = p.new_zeros((), dtype=torch.float32)
            self.state[place] = [steps, torch.zeros_like(p), torch.zeros_like(p)]
        return self.state[place]

    @property
    def layout(self) -> list[tuple[int, bool]]:
        """The calls of `start` that make this state."""
        return [(place, len(state) == 1) for place, state in self.state.items()]

    @torch.no_grad()
    def step(self) -> None:
        """Applies the parameters' gradients, and clears them."""
        ours: list[tuple[Tensor | None, ...]] = []
        gpus, torchs, seen = [], [], watched()  # our kernels are no operators, and could not be recorded
        first = self.parameters[0]  # one launch serves one device
        for place, p in enumerate(self.parameters):
            if (grad := p.grad) is None:
                continue
            sparse, p.grad = grad.is_sparse, None
            state = self.state.get(place) or self.start(place, sparse and id(p) not in self.dense)
            if len(state) == 1:
                self._move_rows(p, grad if sparse else grad.to_sparse(1), *state)
            elif (
                not (seen or p.is_meta)
                and p.is_contiguous()
                and on_triton(p, first)
                and is_verified("adam", p)
            ):
                gpus.append((p, grad.to_dense().contiguous(), *state))
            elif seen or not (p.is_cpu and p.dtype is torch.float32 and p.ndim <= 4 and p.is_contiguous()):
                torchs.append((p, grad.to_dense(), *state))
            elif sparse:
                ours.append((p, grad._values().contiguous(), grad._indices()[0].contiguous(), *state))
            else:
                ours.append((p, grad.contiguous(), None, *state))
        if ours:
            on_cpu("adam", (*zip(*ours, strict=True), self.lr, *BETAS, EPSILON))
        if gpus:
            with torch.cuda.device_of(first):
                launcher("adam")(gpus, self.lr, BETAS, EPSILON)
        if torchs:
            weights, grads, steps, squares, means = map(list, zip(*torchs, strict=True))
            adam(
                weights, grads, means, squares, [], steps,
                lr=self.lr, beta1=BETAS[0], beta2=BETAS[1], eps=EPSILON, weight_decay=0,
                amsgrad=False, maximize=False, fused=True,
            )  # fmt: skip

    def _move_rows(self, table: Tensor, grad: Tensor, state: Tensor) -> None:
        ids, grad = (_merged if grad.is_cpu else _summed)(grad._indices()[0], grad._values())
        square = grad.square().mean(1, keepdim=True)
        used = square.sign()  # a row of zeros is no use
        own = state.index_select(0, ids).lerp_(torch.cat([square, used], 1), used * (1 - BETAS[1]))
        state.index_copy_(0, ids, own)
        scale = (own[:, :1] / own[:, 1:].clamp(min=1e-3)).sqrt_().add_(EPSILON)
        table.index_copy_(0, ids, table.index_select(0, ids).addcdiv_(grad, scale, value=-self.row_lr))


def _merged(ids: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """The distinct ids, and the whole gradient of each."""
    ids, places = ids.unique(return_inverse=True)
    return ids, values.new_zeros(len(ids), values.shape[1]).index_add_(0, places, values)


def _summed(ids: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """The same with the duplicates kept, since a shape that depends on the ids would make a GPU wait.

    It sums in a fixed order, or the processes' copies of the table would drift apart.
    """
    places = torch.searchsorted(ids.sort().values, ids)
    return ids, torch.zeros_like(values).index_put_((places,), values, accumulate=True)[places]
