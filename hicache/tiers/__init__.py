"""Page pools, stores, the transfers between them, and the cache that joins them."""
