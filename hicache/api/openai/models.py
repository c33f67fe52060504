"""The served model and its adapters."""

import time

from starlette.requests import Request
from starlette.responses import Response

from hicache.api.bodies import Addressed
from hicache.api.http import Json, engine_of, json_response
from hicache.engine.core import Core

_STARTED = int(time.time())


async def models(request: Request) -> Response:
    core = engine_of(request).core
    return json_response(
        {"object": "list", "data": [_card(core, name) for name in (None, *core.variants.adapter_names)]}
    )


async def model(request: Request) -> Response:
    adapter = Addressed(model=request.path_params["name"]).cache_options(request)["adapter"]
    return json_response(_card(engine_of(request).core, adapter))


def _card(core: Core, adapter: str | None) -> Json:
    return {
        "id": adapter or core.model_name,
        "object": "model",
        "created": _STARTED,
        "owned_by": "hicache",
        "parent": core.model_name if adapter else None,
        "max_model_len": core.context_tokens,
    }
