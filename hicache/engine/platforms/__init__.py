"""What differs between running on a CPU and on a GPU: kernels, pools and copies."""
