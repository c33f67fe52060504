"""A real server on a real port, in this process, which starts far sooner than one of its own."""

import socket
import threading
from contextlib import contextmanager

import uvicorn

from hicache import AsyncEngine
from hicache.server import create_app


@contextmanager
def listening(app):
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, timeout_graceful_shutdown=5))
    with socket.socket(proto=socket.IPPROTO_TCP) as listener:
        listener.bind(("127.0.0.1", 0))
        listener.listen()
        thread = threading.Thread(target=server.run, args=[[listener]], daemon=True)
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()


def live_server(model, **options):
    defaults = {"device": "cpu", "threads": 1, "device_cache_size": "16MB", "prefetch_policy": "wait_complete"}
    defaults["storage"] = "file" if options.get("storage_dir") else "none"
    return listening(create_app(AsyncEngine(model, **defaults | options)))
