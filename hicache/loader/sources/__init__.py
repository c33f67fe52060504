"""Each source is a small adapter that yields named tensors."""
