"""/v1/embeddings."""

import base64
from typing import Literal

import numpy as np
from starlette.requests import Request
from starlette.responses import Response

from hicache.api.bodies import Addressed, Prompts, as_batch
from hicache.api.http import engine_of, json_response, read_body, unless_client_leaves
from hicache.api.replies import Usage
from hicache.engine.request import Pooling
from hicache.errors import RequestError


class _Body(Addressed):
    input: Prompts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    pooling: Pooling = "last"


async def embeddings(request: Request) -> Response:
    body, engine = await read_body(request, _Body), engine_of(request)
    if body.dimensions not in (None, width := engine.core.model.spec.hidden_size):
        raise RequestError(f"dimensions is not supported, except as the model's own {width}", "dimensions")
    work = engine.embed(as_batch(body.input), pooling=body.pooling, **body.cache_options(request))
    data, usage = [], Usage()
    for result in await unless_client_leaves(request, work):
        usage.add(result)
        is_packed = body.encoding_format == "base64"
        vector = base64.b64encode(np.array(result.embedding, "<f4").data).decode() if is_packed else result.embedding
        data.append({"object": "embedding", "index": result.index, "embedding": vector})
    counts = {
        "prompt_tokens": usage.prompt_tokens,
        "total_tokens": usage.prompt_tokens,
        "prompt_tokens_details": usage.hits,
    }
    return json_response(
        {"object": "list", "model": body.model or engine.core.model_name, "data": data, "usage": counts}
    )
