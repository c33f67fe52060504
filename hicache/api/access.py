"""Who may call what."""

import hmac
import ipaddress
from urllib.parse import urlsplit

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from hicache.api.http import engine_of, error_response
from hicache.config import ServerConfig


class SameOrigin:
    """Keeps web pages on other origins out, including those whose name was rebound to loopback."""

    def __init__(self, app: ASGIApp, config: ServerConfig) -> None:
        self._app = app
        self._local_only = _is_loopback(config.host)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] == "http" and (reason := self._objection(request := Request(scope))):
            app = error_response(request, HTTPException(403, reason))
        await app(scope, receive, send)

    def _objection(self, request: Request) -> str | None:
        host = request.headers.get("host", "localhost")
        origin = request.headers.get("origin")
        if origin is not None and origin.partition("://")[2] != host:
            return "requests from web pages on other origins are refused"
        if self._local_only and not _is_loopback(_host_name(host)):
            return "this server listens on loopback, so the Host header must name a loopback address"
        return None


def require_admin(request: Request) -> None:
    config = engine_of(request).core.config.server
    if config.admin_key:
        offered = request.headers.get("authorization", "").encode("latin-1")
        if not hmac.compare_digest(offered, f"Bearer {config.admin_key}".encode()):
            raise HTTPException(401, "this route needs the admin key as a bearer token")
    elif not _is_loopback(config.host):
        raise HTTPException(403, "beyond loopback, admin routes work only if the server is given --admin-key")


def _host_name(authority: str) -> str:
    try:
        return urlsplit(f"//{authority}").hostname or ""
    except ValueError:
        return ""


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
