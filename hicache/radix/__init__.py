"""Page keys, the prefix tree and the order of eviction. No tensors and no I/O."""
