"""Prefix caching for models with recurrent state, which can go on only from where a snapshot of it was taken.

A snapshot is a chain of ordinary pages that hangs from the page of KV at whose end it was taken, under a token
that no vocabulary has. Every tier, key, checksum and budget therefore serves it as it serves KV.
"""
