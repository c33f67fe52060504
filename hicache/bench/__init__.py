"""Workloads and load generation."""
