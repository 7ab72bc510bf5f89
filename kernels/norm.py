"""Layer normalisation. A program holds a tile of whole rows; backward works out their statistics again."""

import triton
import triton.language as tl
from torch import Tensor

from fastrec.kernels.rows import Sums, get, launch, own_rows, put, tiling

TILE = 4096  # elements


@triton.jit
def norm(
    x: tl.tensor, j: tl.tensor, Gain: tl.tensor, Shift: tl.tensor, eps: float, WIDTH: tl.constexpr
) -> tl.tuple:
    """-> the result, the rows before gain and shift, and 1 / their deviation"""
    centred = tl.where(j < WIDTH, x - tl.sum(x, 1, keep_dims=True) / WIDTH, 0.0)
    # Rows past the end are zero, and must stay finite also without an eps.
    inverse = 1 / tl.sqrt_rn(tl.maximum(tl.sum(centred * centred, 1, keep_dims=True) / WIDTH + eps, 1e-37))
    unit = centred * inverse
    return unit * tl.load(Gain + j, j < WIDTH, 0.0) + tl.load(Shift + j, j < WIDTH, 0.0), unit, inverse


@triton.jit
def norm_backward(
    dout: tl.tensor, unit: tl.tensor, inverse: tl.tensor, j: tl.tensor, Gain: tl.tensor,
    DGain: tl.tensor, DShift: tl.tensor, WIDTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Writes this tile's part of the sums. -> dx"""
    tl.store(DGain + j, tl.sum(dout * unit, 0, keep_dims=True), j < WIDTH)
    tl.store(DShift + j, tl.sum(dout, 0, keep_dims=True), j < WIDTH)
    dunit = dout * tl.load(Gain + j, j < WIDTH, 0.0)
    along = tl.sum(dunit, 1, keep_dims=True) + unit * tl.sum(dunit * unit, 1, keep_dims=True)
    return (dunit - along / WIDTH) * inverse


@triton.jit(do_not_specialize=["rows"])
def layer_norm_fwd_kernel(
    X: tl.tensor, Gain: tl.tensor, Shift: tl.tensor, Out: tl.tensor, eps: float, rows: int,
    WIDTH: tl.constexpr, M: tl.constexpr, K: tl.constexpr,
) -> None:  # fmt: skip
    i, j = own_rows(M), tl.arange(0, K)[None, :]
    put(Out, i, j, rows, WIDTH, norm(get(X, i, j, rows, WIDTH), j, Gain, Shift, eps, WIDTH)[0])


@triton.jit(do_not_specialize=["rows"])
def layer_norm_bwd_kernel(
    DOut: tl.tensor, X: tl.tensor, Gain: tl.tensor, DX: tl.tensor, DGain: tl.tensor, DShift: tl.tensor,
    pitch: int, eps: float, rows: int, WIDTH: tl.constexpr, M: tl.constexpr, K: tl.constexpr,
) -> None:  # fmt: skip
    i, j, part = own_rows(M), tl.arange(0, K)[None, :], tl.program_id(0).to(tl.int64) * pitch
    _, unit, inverse = norm(get(X, i, j, rows, WIDTH), j, Gain, Gain, eps, WIDTH)
    dout = get(DOut, i, j, rows, WIDTH)
    put(
        DX, i, j, rows, WIDTH, norm_backward(dout, unit, inverse, j, Gain, DGain + part, DShift + part, WIDTH)
    )


def layer_norm_forward(x: Tensor, gain: Tensor, shift: Tensor, eps: float, out: Tensor) -> None:
    programs, sizes = tiling(x, TILE)
    launch(layer_norm_fwd_kernel, programs, x.contiguous(), gain, shift, out, eps, **sizes)


def layer_norm_backward(
    dout: Tensor, x: Tensor, gain: Tensor, eps: float, dx: Tensor, *grads: Tensor
) -> None:
    programs, sizes = tiling(x, TILE)
    sums, inputs = Sums(list(grads), programs), (dout.contiguous(), x.contiguous(), gain)
    launch(layer_norm_bwd_kernel, programs, *inputs, dx, *sums.parts, sums.pitch, eps, **sizes)
    sums.finish()
