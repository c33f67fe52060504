"""Requests, the scheduler, the step loop, and text in and out."""
