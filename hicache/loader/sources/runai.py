"""Safetensors files through the Run:ai model streamer, which reads with many threads from disk or S3."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from hicache.errors import ConfigError, HicacheError
from hicache.loader.folder import TOKENIZER_FILES
from hicache.loader.source import Reader, Source, by_layer, needs_extra


def fetch_settings(url: str, folder: Path) -> None:
    with _streaming(url):
        from runai_model_streamer import pull_files  # type: ignore

        pull_files(url.rstrip("/") + "/", str(folder), TOKENIZER_FILES)


def open_runai(locations: list[str]) -> Source:
    readers = {name: reader for location in locations for name, reader in _open_file(location).items()}
    return Source(readers, [Path(location) for location in locations if "://" not in location])


def _open_file(location: str) -> dict[str, Reader]:
    def read(names: Collection[str]) -> dict[str, torch.Tensor]:
        with _streaming(location), SafetensorsStreamer() as streamer:
            streamer.stream_file(location, tensor_names=names)
            return {name: tensor.clone() for name, tensor in streamer.get_tensors()}

    with _streaming(location):
        from runai_model_streamer import DistributedStreamer, SafetensorsStreamer
        from runai_model_streamer.safetensors_streamer.safetensors_pytorch import prepare_request  # type: ignore

        with DistributedStreamer() as streamer:
            [(_, header, _)] = prepare_request(streamer, [location], None)
    return by_layer([tensor.name for tensor in header], read)


@contextmanager
def _streaming(location: str) -> Iterator[None]:
    try:
        with needs_extra("runai"):
            yield
    except HicacheError:
        raise
    except Exception as error:  # the streamer and boto3 each have their own kinds
        raise ConfigError(f"cannot stream {location}: {' '.join(str(error).split())}") from error
