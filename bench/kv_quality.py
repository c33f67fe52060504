"""What rounding the KV costs on real text, against Transformers in float32."""

from pathlib import Path
from typing import Annotated

import torch
import typer
from transformers import AutoModelForCausalLM

from hicache import system
from hicache.config import ModelConfig
from hicache.engine.model import ModelInfo
from hicache.kernels.cpu.backend import CpuBackend
from hicache.kernels.interface import Span, StepLimits
from hicache.layout import ceil_div
from hicache.loader.checkpoint import Checkpoint
from hicache.models.decoder import Decoder
from hicache.tiers.memory import RamPages

_PASSAGE_SPACING_TOKENS = 20_000
_ROWS = 64


def logprobs(model: ModelInfo, tokens: list[int], kv_dtype: torch.dtype) -> torch.Tensor:
    """[tokens, vocabulary]. Each token is a span of its own, so that each gets logits."""
    assert model.files is not None
    spec, backend = model.spec, CpuBackend(system.allowed_cores())
    layout = spec.page_layout(16, kv_dtype)
    table = list(range(ceil_div(len(tokens), layout.page_size)))
    decoder = Decoder(spec, Checkpoint(model.files.open(), model.encoding), backend)
    step = backend.prepare(decoder, layout, RamPages(layout, len(table)).tensor, StepLimits(_ROWS, _ROWS, len(tokens)))
    spans = [Span([token], position, table, logit_rows=1) for position, token in enumerate(tokens)]
    return torch.cat(
        [step(spans[start : start + _ROWS]).logits.log_softmax(1) for start in range(0, len(spans), _ROWS)]
    )


def main(
    text: Annotated[Path, typer.Option(help="UTF-8 prose of at least 100,000 tokens.")],
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    passages: int = 4,
    length: int = 2048,
) -> None:
    info, prose = ModelInfo.load(ModelConfig.model_validate({"model": model})), text.read_text("utf-8-sig")
    tokens = info.tokenizer.encode(prose, len(prose))
    reference = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).requires_grad_(False)
    measures: dict[torch.dtype, list[torch.Tensor]] = {torch.float32: [], torch.float16: [], torch.int8: []}
    for index in range(1, passages + 1):
        passage = torch.tensor(tokens[index * _PASSAGE_SPACING_TOKENS :][: length + 1])
        exact = reference(passage[None, :-1]).logits[0].log_softmax(1)
        for dtype, found in measures.items():
            ours = exact if dtype == torch.float32 else logprobs(info, passage[:-1].tolist(), dtype)
            actual, exact_actual = (rows.gather(1, passage[1:, None])[:, 0] for rows in (ours, exact))
            divergence, agrees = (exact.exp() * (exact - ours)).sum(1), ours.argmax(1) == exact.argmax(1)
            found.append(torch.stack([actual, (actual - exact_actual).abs(), divergence, agrees]))
    typer.echo("| KV | perplexity | mean KL | largest logprob error | same greedy token |\n" + "| --- " * 5 + "|")
    for dtype, found in measures.items():
        actual, error, divergence, agrees = torch.cat(found, dim=1)
        figures = f"{(-actual.mean()).exp():.3f} | {divergence.mean():.1e} | {error.max():.3f} | {agrees.mean():.2%}"
        typer.echo(f"| {str(dtype).removeprefix('torch.')} | {figures} |")


if __name__ == "__main__":
    typer.run(main)
