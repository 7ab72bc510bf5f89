import pytest
import torch
import torch.nn.functional as F

from fastrec import nn, ops


def test_memory_learns_to_recall_what_it_was_shown():
    """The second input is blank, so only the memory can carry the first one."""
    layer = nn.Memory(4, slots=3, width=4)
    optimizer = torch.optim.Adam(layer.parameters(), 0.05)
    for _ in range(150):
        x = torch.rand(32, 4) - 0.5
        _, memory = layer(x, layer.initial.expand(32, -1, -1))
        loss = F.mse_loss(layer.read(torch.zeros_like(x), memory), x)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    assert loss < x.var() / 10
    assert all(p.grad is not None for p in layer.parameters())


def test_a_shared_memory_reads_before_it_writes_in_any_order():
    layer, x = nn.Memory(5, slots=7, width=6), torch.randn(9, 5)
    read, memory = layer(x)
    assert torch.equal(read, layer.read(x))
    assert not torch.allclose(memory, layer.initial)
    torch.testing.assert_close(layer(x.flip(0))[1], memory)


def test_memory_refuses_sizes_of_zero():
    with pytest.raises(ValueError, match="must be positive"):
        nn.Memory(4, slots=0)


def test_the_thin_layers_pass_their_settings_on():
    x, d = torch.randn(2, 3, 4)
    assert torch.equal(nn.MaskedSoftmax(0)(x, d > 0), ops.masked_softmax(x, d > 0, 0))
    assert torch.equal(nn.OrthogonalProjection(50)(x, d), ops.orthogonal_project(x, d, 50))
