"""Every route of the server."""

from hicache.api import anthropic, cache, dashboard, openai, operations, sglang, updates, weights_source

ROUTES = [
    route
    for group in (openai, anthropic, sglang, cache, updates, weights_source, operations, dashboard)
    for route in group.ROUTES
]
