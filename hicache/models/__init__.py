"""The decoder, written once against the kernel interface, and a small spec for each family."""
