"""The RAG and chat workloads on Qwen3.5-0.8B's shape, beside llama.cpp. docs/models.md has the commands."""

import json
import shutil
import tempfile
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Annotated

import tokenizers
import typer
from safetensors.torch import save_file

from hicache.bench import workloads
from hicache.bench.client import Client
from hicache.bench.servers import HICACHE_SERVE, running
from hicache.config import ModelConfig
from hicache.engine.model import ModelInfo
from hicache.engine.platforms.cpu import CpuPlatform
from hicache.engine.weights import Weights
from hicache.loader.folder import TOKENIZER_FILES, find_folder
from hicache.models.shapes import SHAPES

app = typer.Typer(add_completion=False)

_SHAPE, _TOKENIZER, _NAME = "Qwen3.5-0.8B", "HuggingFaceTB/SmolLM2-135M-Instruct", "benchmark"


@app.command()
def make(folder: Path) -> None:
    """Random weights with SmolLM2's tokenizer and template, for llama.cpp's converter."""
    folder.mkdir(parents=True)
    for path in find_folder(_TOKENIZER, None, TOKENIZER_FILES).glob("tokenizer*"):
        shutil.copyfile(path, folder / path.name)
    config = SHAPES[_SHAPE] | {"architectures": ["Qwen3_5ForCausalLM"], "eos_token_id": 2}
    (folder / "config.json").write_text(json.dumps(config))
    with ExitStack() as cleanup:
        model = ModelInfo.load(ModelConfig(model=_SHAPE, load_format="dummy"))
        tensors = dict(Weights(model, CpuPlatform(1, cleanup)).tensors())
    tensors["model.embed_tokens.weight"][_tokenizer().get_vocab_size() :] = 0  # so that replies are text
    save_file(tensors, folder / "model.safetensors")


@app.command()
def run(
    gguf: str,
    text: Annotated[Path, typer.Option(help="UTF-8 prose of at least 50,000 tokens.")],
    llama_server: Annotated[Path | None, typer.Option(help="Measure this native build instead of hicache.")] = None,
    slots: int = 1,
    documents: int = 6,
    conversations: int = 8,
) -> None:
    tokenizer = _tokenizer()
    passages = workloads.Passages(tokenizer.encode(text.read_text("utf-8-sig")).ids[10_000:], tokenizer.decode)
    jobs = {
        "RAG": partial(workloads.rag, documents=[passages.take(2048) for _ in range(documents)], questions=4),
        "chat": partial(workloads.chat, contexts=[passages.take(1024) for _ in range(conversations)], turns=4),
    }
    with tempfile.TemporaryDirectory(dir=".", prefix=".bench-") as store:  # /tmp may be RAM
        command = [*HICACHE_SERVE, gguf, "--served-model-name", _NAME, "--device", "cpu", "--storage-dir", store]
        command += ["--speculation", "off"]
        if llama_server:
            command = [
                str(llama_server),
                "-m",
                gguf,
                "--alias",
                _NAME,
                "-fa",
                "on",
                "-np",
                str(slots),
                "-c",
                str(slots * 8192),
            ]
        with running(command) as server:
            client = Client(server.url, _NAME)
            client.chat(workloads.ask("Be brief.", workloads.QUESTIONS[0]), 4)  # warm-up
            for name, job in jobs.items():
                start_s = time.perf_counter()
                if replies := job(client, clients=4, tokens=32):
                    computed = sum(reply.prompt_tokens - (reply.cached_tokens or 0) for reply in replies)
                    typer.echo(f"{name}: {time.perf_counter() - start_s:.1f} s, {computed:,} prompt tokens computed")


def _tokenizer() -> tokenizers.Tokenizer:
    return tokenizers.Tokenizer.from_file(str(find_folder(_TOKENIZER, None, TOKENIZER_FILES) / "tokenizer.json"))


if __name__ == "__main__":
    app()
