"""Times each feature through Python and through HTTP, with few clients and with many."""

import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import httpx
import typer
from prose import read_passages

from hicache import Engine, SamplingParams
from hicache.bench import load
from hicache.bench.client import Client
from hicache.bench.servers import HICACHE_SERVE, running

_TOKENS = 24
_STRINGS = {"type": "array", "items": {"type": "string"}, "minItems": 30}
_FEATURES: dict[str, dict[str, Any]] = {
    "greedy": {"temperature": 0},
    "top-p, penalties": {"top_p": 0.9, "repetition_penalty": 1.1, "frequency_penalty": 0.1},
    "20 logprobs": {"logprobs": 20},
    "JSON schema": {"json_schema": _STRINGS},
    "banned words": {"banned_words": ["Darcy", "Bingley", "however"]},
    "n = 8": {"n": 8},
    "8 beams": {"beam_width": 8},
}


def seconds(work: Callable[[], object]) -> float:
    start_s = time.perf_counter()
    work()
    return time.perf_counter() - start_s


def main(
    text: Annotated[Path, typer.Option(help="UTF-8 prose of at least 20,000 tokens.")],
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    clients: Annotated[list[int], typer.Option()] = [1, 8, 64],  # noqa: B006
    feature: Annotated[list[str], typer.Option()] = [*_FEATURES],  # noqa: B006
    kv_cache_dtype: str = "auto",
    storage: str = "file",
    adapter: Annotated[str | None, typer.Option(help="A LoRA adapter for every request.")] = None,
) -> None:
    """Prints the milliseconds for each step of decoding, on one cached document of 512 tokens."""
    document = read_passages(text, model).take(512)
    with tempfile.TemporaryDirectory(dir=".", prefix=".bench-") as store:
        options = {"speculation": "off", "kv_cache_dtype": kv_cache_dtype, "storage": storage, "storage_dir": store}
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
        with Engine(model, **options) as engine, running([*HICACHE_SERVE, model, *flags]) as server:
            client = Client(server.url, "adapter" if adapter else model)
            if adapter:
                engine.load_adapter("adapter", adapter)
                httpx.post(f"{server.url}/load_lora_adapter", json={"lora_name": "adapter", "lora_path": adapter})

            def in_python(prompts: list[str], fields: dict[str, Any]) -> None:
                engine.generate(prompts, SamplingParams(**fields), adapter=adapter and "adapter")

            def over_http(prompts: list[str], fields: dict[str, Any]) -> None:
                load.replies(load.run(client, [load.Call(fields | {"prompt": one}) for one in prompts], len(prompts)))

            typer.echo("| feature | " + " | ".join(f"{count}: Python, HTTP" for count in clients) + " |")
            for name in feature:
                cells, fields = [], _FEATURES[name] | {"max_tokens": _TOKENS, "min_tokens": _TOKENS, "seed": 0}
                for count in clients:
                    # Eight choices or beams stand for eight clients.
                    prompts = [
                        f"{document} ({place})"
                        for place in range(count // fields.get("n", fields.get("beam_width", 1)))
                    ]
                    times_ms = []
                    for run in (in_python, over_http) if prompts else ():
                        run(prompts, fields | {"max_tokens": 1, "min_tokens": 1})
                        times_ms.append(seconds(partial(run, prompts, fields)) / _TOKENS * 1e3)
                    cells.append(", ".join(f"{one:.1f}" for one in times_ms))
                typer.echo(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    typer.run(main)
