import os

import pytest

from hicache import ConfigError
from hicache.loader import digests
from tests.checkpoints import save_checkpoint


def first_shard(folder):
    return min(folder.glob("*.safetensors"))


def edit_config(folder, old, new):
    (folder / "config.json").write_text((folder / "config.json").read_text().replace(old, new))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda folder: first_shard(folder).unlink(), r"model-00001-of-\d+.safetensors is missing"),
        (lambda folder: os.truncate(first_shard(folder), 5000), "not a whole safetensors file"),
        (lambda folder: (folder / "config.json").unlink(), "cannot read .*config.json"),
        (lambda folder: edit_config(folder, ": 200", ": 300"), r"\[200, 96\], but the config implies \[300, 96\]"),
        (lambda folder: edit_config(folder, '_layers": 3', '_layers": 4'), "lacks the tensor model.layers.3"),
        (lambda folder: (folder / "tokenizer.json").unlink(), "tokenizer"),
    ],
)
def test_a_damaged_folder_gives_one_line_with_the_cause(start, tmp_path, damage, cause):
    folder = save_checkpoint(tmp_path / "model", max_shard_size="100KB")
    damage(folder)
    with pytest.raises(ConfigError, match=cause) as caught:
        start(folder)
    assert "\n" not in str(caught.value)


def test_weights_are_hashed_once(start, tmp_path, monkeypatch):
    folder, hashed, digest = save_checkpoint(tmp_path / "model"), [], digests.tensor_digest
    monkeypatch.setattr(digests, "tensor_digest", lambda tensor: hashed.append(1) or digest(tensor))
    start(folder)
    assert len(hashed) == 30
    start(folder)
    assert len(hashed) == 30
