"""Answers questions about a folder of text files, each of which is computed once and pinned.

python examples/rag_service.py FOLDER
curl localhost:8001/ask -d 'Which lever opens the door?'
curl -X DELETE localhost:8001/documents/manual.txt
"""

import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

import typer
import uvicorn
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.routing import Route

from hicache import AsyncEngine, RequestError, SamplingParams

PIN_SECONDS = 7 * 86400


def create_app(engine: AsyncEngine, folder: Path) -> Starlette:
    documents = {path.name: path.read_text("utf-8-sig") for path in sorted(folder.glob("*.txt"))}

    def messages(name: str, question: str) -> list[dict[str, str]]:
        """The document comes first, since only a prefix can hit."""
        system = f"Answer from this document.\n\n{documents[name]}"
        return [{"role": "system", "content": system}, {"role": "user", "content": question}]

    @asynccontextmanager
    async def lifespan(_: Starlette) -> AsyncIterator[None]:
        async with engine:
            for name in documents:  # a salt for each, so that it can be purged with every question about it
                await engine.warm(messages(name, ""), pin_seconds=PIN_SECONDS, cache_salt=name)
            yield

    async def ask(request: Request) -> JSONResponse:
        question = (await request.body()).decode(errors="replace")
        if not (name := max(documents, key=lambda name: len(words(question) & words(documents[name])), default=None)):
            return JSONResponse({"error": "there are no documents"}, 404)
        try:
            reply = await engine.chat(
                messages(name, question), SamplingParams(max_tokens=64, temperature=0), cache_salt=name
            )
        except RequestError as error:
            return JSONResponse({"error": str(error)}, 400)
        return JSONResponse({"answer": reply.text, "document": name, "cached_tokens": reply.cached_tokens})

    async def forget(request: Request) -> JSONResponse:
        if documents.pop(name := request.path_params["name"], None) is None:
            return JSONResponse({"error": "there is no such document"}, 404)
        return JSONResponse((await engine.purge(all=True, cache_salt=name)).removed_tokens_by_tier)

    routes = [Route("/ask", ask, methods=["POST"]), Route("/documents/{name}", forget, methods=["DELETE"])]
    return Starlette(routes=routes, lifespan=lifespan)


def words(text: str) -> set[str]:
    return set(re.findall(r"\w{4,}", text.lower()))


def main(folder: Path, model: str = "HuggingFaceTB/SmolLM2-135M-Instruct", port: int = 8001) -> None:
    uvicorn.run(create_app(AsyncEngine(model), folder), port=port)


if __name__ == "__main__":
    typer.run(main)
