"""Builds the Starlette app and owns its life cycle."""

import gc
import logging
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware

from hicache.api import openai, operations
from hicache.api.access import SameOrigin
from hicache.api.http import error_response
from hicache.config import Config, ServerConfig
from hicache.engine.asynchronous import AsyncEngine
from hicache.errors import ConfigError, HicacheError

logger = logging.getLogger(__name__)

_DRAIN_S = 10  # how long open requests may go on after a stop signal
_IDLE_CONNECTION_S = 75  # longer than clients and proxies keep theirs, so that they close first


def create_app(engine: AsyncEngine) -> Starlette:
    @asynccontextmanager
    async def lifespan(_: Starlette) -> AsyncIterator[None]:
        async with engine:
            yield

    app = Starlette(
        routes=[*openai.ROUTES, *operations.ROUTES],
        middleware=[Middleware(SameOrigin, engine.core.config.server)],
        exception_handlers=dict.fromkeys((HicacheError, HTTPException), error_response),
        lifespan=lifespan,
    )
    app.state.engine = engine
    return app


def run(options: dict[str, Any]) -> None:
    address = Config.from_options(**options).server
    with _bind(address) as listener:  # before the slow part, so that a busy port is reported at once
        engine = AsyncEngine(**options)
        gc.freeze()  # otherwise a full collection walks all of torch and Transformers in mid-stream
        gc.enable()
        listener.listen()
        logger.info(
            "Serving %s, up to %d tokens, at http://%s:%d",
            *(engine.core.model_name, engine.core.context_tokens, address.host, listener.getsockname()[1]),
        )
        settings = uvicorn.Config(
            create_app(engine),
            log_level="warning",
            timeout_graceful_shutdown=_DRAIN_S,
            timeout_keep_alive=_IDLE_CONNECTION_S,
        )
        uvicorn.Server(settings).run([listener])


def _bind(address: ServerConfig) -> socket.socket:
    listener = socket.socket(socket.AF_INET6 if ":" in address.host else socket.AF_INET, proto=socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((address.host, address.port))
    except OSError as error:
        listener.close()
        raise ConfigError(f"cannot listen on {address.host}:{address.port}: {error.strerror}") from error
    return listener
