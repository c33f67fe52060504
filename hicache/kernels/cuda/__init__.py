"""Triton kernels and cuBLAS. Only `device` calls CUDA, so the rest also runs in Triton's interpreter."""
