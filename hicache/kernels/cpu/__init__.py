"""Numba kernels. Every row is summed in a fixed order, whatever its batch, chunk or thread."""
