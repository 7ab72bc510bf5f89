import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fastrec
from fastrec.ops.windows import window_attention
from tests.ops.harness import CPU, on


def attend(backend, qkv, windows):
    """windows: (start, end) pairs. They are repeated, so that the kernel finds them worth its while."""
    starts, ends = torch.tensor(windows * 3 + [(0, len(qkv))] * 3).T
    offsets = torch.cat([torch.tensor([0]), (ends - starts).cumsum(0)])
    with fastrec.backend(backend):
        return window_attention(qkv, starts, offsets, int(offsets[-1]), len(qkv))


@on(CPU)
@given(
    ends=st.lists(st.integers(0, 60), max_size=40),
    length=st.sampled_from([1, 5, 30]),
    sliding=st.booleans(),
    width=st.sampled_from([1, 8, 25]),
    scale=st.sampled_from([1, 100]),
)
def test_against_float64(target, ends, length, sliding, width, scale):
    windows = [(max(end - length, 0), end) for end in (sorted(ends) if sliding else ends)]
    qkv = torch.randn(60, 3, 2, width)
    qkv[:, 0] *= scale
    exact = attend("reference", qkv.double(), windows)
    error, eager = (
        (attend(name, qkv, windows) - exact).abs().max() for name in (target.backend, "reference")
    )
    assert error <= 4 * eager + 1e-6


@on(CPU)
def test_no_token_outside_a_window_reaches_it(target):
    qkv, windows = torch.randn(20, 3, 2, 8), [(i, i + 10) for i in range(11)]
    clean = attend(target.backend, qkv, windows)
    qkv[2], qkv[17] = torch.nan, 1e30
    assert attend(target.backend, qkv, windows)[30:80].equal(clean[30:80])


@pytest.mark.parametrize("window", [(-1, 3), (2, 6)])
def test_a_window_beyond_the_tokens(window):
    with pytest.raises(ValueError, match="within the 5 tokens"):
        attend("auto", torch.ones(5, 3, 1, 2), [window])
