"""A dropout probability as kernels take it. This module loads without Triton."""


def threshold(p: float) -> int:
    """The int32 below which a share `p` of all int32 lie."""
    return min(int(p * 2**32), 2**32 - 1) - 2**31


def rescale(p: float) -> float:
    return 1 / (1 - p) if p < 1 else 0.0
