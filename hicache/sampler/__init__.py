"""Sampling settings, and choosing a token from logits."""
