"""Tensor parallelism: each rank is a process with a share of every layer's heads and MLP, and of every page.

Rank 0 is the engine's own process. It alone schedules and owns the tree; the others only execute.
"""
