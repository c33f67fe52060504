"""Passages of real text, for the benchmarks here."""

from pathlib import Path

from hicache.bench.workloads import Passages
from hicache.engine.tokenizer import Tokenizer
from hicache.loader.folder import TOKENIZER_FILES, find_folder

_FRONT_MATTER_TOKENS = 10_000


def read_passages(text: Path, model: str) -> Passages:
    tokenizer, prose = Tokenizer.load(find_folder(model, None, TOKENIZER_FILES)), text.read_text("utf-8-sig")
    return Passages(tokenizer.encode(prose, len(prose))[_FRONT_MATTER_TOKENS:], tokenizer.decode)
