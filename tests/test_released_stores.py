"""The stores that each release wrote still open, whole, and their keys still fit the model beside them.

`python -m tests.test_released_stores` adds this release's.
"""

import tarfile
import tempfile
from importlib.metadata import version
from pathlib import Path

import pytest
from typer.testing import CliRunner

from hicache import Engine
from hicache.cli import app
from hicache.tiers.stores import LOCAL_STORES
from tests.checkpoints import PARAMS, assert_matches_transformers, save_checkpoint

RELEASED = Path(__file__).parent / "released"
PROMPT = list(range(10, 60))
OWNERS = [{}, {"tenant": "acme", "cache_salt": "manuals"}]


@pytest.mark.parametrize("archive", sorted(RELEASED.glob("*.tar.xz")), ids=lambda path: path.name)
def test_a_released_store_is_a_hit(start, storage, tmp_path, archive):
    with tarfile.open(archive) as tar:
        tar.extractall(tmp_path, filter="data")
    assert CliRunner().invoke(app, ["cache", "verify", "--storage-dir", str(tmp_path / "store")]).exit_code == 0
    engine = start(tmp_path / "model", storage=storage)
    for owner in OWNERS:
        [result] = engine.generate([PROMPT], PARAMS.model_copy(update={"temperature": 0}), **owner)
        assert result.cached_tokens_by_tier["storage"] == 48
        assert_matches_transformers(tmp_path / "model", PROMPT, result, tolerance=0.02)


def add_this_release():
    with (
        tempfile.TemporaryDirectory() as folder,
        tarfile.open(RELEASED / f"{version('hicache')}.tar.xz", "x:xz") as tar,
    ):
        model = save_checkpoint(Path(folder, "model"), hidden_size=16, intermediate_size=16, num_hidden_layers=2)
        for storage in LOCAL_STORES:
            with Engine(model, device="cpu", storage=storage, storage_dir=Path(folder, "store")) as engine:
                for owner, pin_seconds in zip(OWNERS, (None, 3e8), strict=True):
                    engine.warm(PROMPT, pin_seconds=pin_seconds, **owner)
        tar.add(folder, ".")


if __name__ == "__main__":
    add_this_release()
