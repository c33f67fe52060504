"""Times other models and longer prompts over HTTP, beside the floors of this machine."""

import json
import random
import statistics
import tempfile
from pathlib import Path
from typing import Annotated

import typer
from floors import Floors, Machine
from transformers import AutoConfig

from hicache.bench import load
from hicache.bench.client import Client, exactly
from hicache.bench.servers import HICACHE_SERVE, running
from hicache.models.shapes import SHAPES

_QUESTION_TOKENS = 16
_MIXTURE = {"model_type": "qwen3_moe", "num_experts": 64, "num_experts_per_tok": 8, "moe_intermediate_size": 512}
_RANDOM_MODELS = SHAPES | {"mixture": SHAPES["Qwen3-0.6B"] | _MIXTURE | {"num_hidden_layers": 16}}


def measure(client: Client, floors: Floors, length: int) -> list[tuple[float, float]]:
    """Each time beside its floor."""
    generator = random.Random(length)
    document = generator.choices(range(100, 10_000), k=length)

    def question(tokens: int) -> load.Call:
        return load.Call(
            {"prompt": document + generator.choices(range(100, 10_000), k=_QUESTION_TOKENS)} | exactly(tokens)
        )

    cold, cached = client.send({"prompt": document} | exactly(1)), client.send(question(24).body)
    together = load.replies(load.run(client, [question(24) for _ in range(8)], 8))
    return [
        (cold.first_token_s, floors.prefill_s(length)),
        (cached.first_token_s, floors.prefill_s(_QUESTION_TOKENS, length)),
        (cached.each_token_s, floors.decode_s(length)),
        (statistics.median(reply.each_token_s for reply in together[-4:]), floors.decode_s(length, 8, shared=True)),
    ]


def main(
    model: Annotated[str, typer.Argument(help=f"A model, or on random weights one of {', '.join(_RANDOM_MODELS)}.")],
    length: Annotated[list[int], typer.Option()] = [512, 4096],  # noqa: B006
) -> None:
    machine = Machine.measure()
    with tempfile.TemporaryDirectory() as folder:
        source = [model]
        if model in _RANDOM_MODELS:
            Path(folder, "config.json").write_text(json.dumps(_RANDOM_MODELS[model]))
            source = [folder, "--load-format", "dummy"]
        floors = Floors(machine, AutoConfig.from_pretrained(source[0]))
        with running([*HICACHE_SERVE, *source, "--storage", "none", "--speculation", "off"]) as server:
            typer.echo("| model | context | cold first token | new question | each token | each step, 8 clients |")
            for tokens in length:
                times = measure(Client(server.url, source[0]), floors, tokens)
                cells = (f"{time_s * 1e3:,.0f} ms ({time_s / floor_s:.2f}×)" for time_s, floor_s in times)
                typer.echo(f"| {model} | {tokens:,} | {' | '.join(cells)} |")


if __name__ == "__main__":
    typer.run(main)
