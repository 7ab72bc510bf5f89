"""What only real hardware can show."""

import pytest
import torch

from fastrec import ops

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def randn(*shape):
    return torch.randn(shape, device="cuda", dtype=torch.float16)


def offsets(*bounds):
    return torch.tensor(bounds, device="cuda")


def test_cuda_graph_replays_get_new_masks():
    x, bounds = randn(100, 1, 64), offsets(0, 100)
    ops.attention(x, x, x, bounds, dropout_p=0.5)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):  # which also moves to another stream
        out = ops.attention(x, x, x, bounds, dropout_p=0.5)
    graph.replay()
    first = out.clone()
    graph.replay()
    assert first.isfinite().all()
    assert not torch.equal(out, first)


def test_cuda_new_lengths_compile_nothing(monkeypatch):
    import triton

    def step(*bounds):
        x = randn(bounds[-1], 2, 32).requires_grad_()
        ops.attention(x, x, x, offsets(*bounds), dropout_p=1 / (1 + len(bounds))).backward(x.detach())

    step(0, 5, 50)
    compiled = []
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **call: compiled.append(call["repr"]))
    for bounds in [(0, 1), (0, 16, 64), (0, 7, 700, 1024)]:
        step(*bounds)
    assert not compiled


def test_cuda_more_than_2_to_the_31_elements():
    if torch.cuda.mem_get_info()[0] < 32e9:
        pytest.skip("needs 32 GB on the GPU")
    x = randn(2**23 + 64, 4, 64).requires_grad_()
    out = ops.attention(x, x, x, torch.arange(0, len(x) + 1, 64, device="cuda"))
    (grad,) = torch.autograd.grad(out, x, x.detach())
    last = x[-64:].detach().requires_grad_()
    expected = ops.attention(last, last, last, offsets(0, 64))
    assert torch.equal(out[-64:], expected)
    assert torch.equal(grad[-64:], torch.autograd.grad(expected, last, last.detach())[0])


def test_cuda_sequence_first_batch_of_more_than_2_to_the_31_elements():
    if torch.cuda.mem_get_info()[0] < 32e9:
        pytest.skip("needs 32 GB on the GPU")

    def run_attention(qkv):
        """qkv: [length, sequences, 3, width], so that a tile of 64 tokens spans the whole tensor"""
        qkv = qkv.detach().requires_grad_()
        out = ops.self_attention(qkv.transpose(0, 1).unsqueeze(3), None)
        return out[-2:], torch.autograd.grad(out, qkv, out.detach())[0][:, -2:]

    qkv = randn(64, 200_000, 3, 64)
    torch.testing.assert_close(run_attention(qkv), run_attention(qkv[:, -2:].contiguous()), atol=0, rtol=0)
