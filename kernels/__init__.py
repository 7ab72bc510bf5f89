"""Triton kernels, one file for each op. Their launchers take the same arguments as the CPU kernels."""
