import json
import random

import pytest
from typer.testing import CliRunner

from hicache.cli import app


@pytest.fixture
def hicache(tmp_path, monkeypatch):
    """Runs the command in a scratch folder."""
    monkeypatch.chdir(tmp_path)
    return lambda *arguments: CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture
def write_lines(tmp_path):
    def write_lines(lines, name="requests.jsonl"):
        (tmp_path / name).write_text("".join(json.dumps(line) + "\n" for line in lines))
        return tmp_path / name

    return write_lines


@pytest.fixture
def skewed_trace():
    """A second apart: one of 40 documents, by Zipf's law, and then a block that is never seen again."""
    documents = random.Random(0).choices(range(40), [1 / rank for rank in range(1, 41)], k=300)
    prompts = [[*range(10 * one, 10 * one + 2 + one % 5), 1000 + place] for place, one in enumerate(documents)]
    return [
        {"timestamp": 1000 * place, "input_length": 512 * len(ids), "output_length": 5, "hash_ids": ids}
        for place, ids in enumerate(prompts)
    ]
