"""The ways in which a trainer sends new tensors. None of them unpickles anything."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Literal

import safetensors.torch
import torch
from torch import distributed
from torch._C._distributed_c10d import PrefixStore, Store, TCPStore

from hicache import system
from hicache.errors import ConfigError
from hicache.loader.source import Source
from hicache.loader.sources.safetensors import open_safetensors

_SHARED_MEMORY = Path("/dev/shm")


def from_body(body: bytes) -> dict[str, torch.Tensor]:
    try:
        return safetensors.torch.load(body)
    except safetensors.SafetensorError as error:
        raise ConfigError(f"the body is not whole safetensors data: {error}") from error


def from_shared_memory(name: str) -> Source:
    """A POSIX segment that holds safetensors data and nothing more."""
    if not re.fullmatch(r"/?\w[\w.-]{0,254}", name):
        raise ConfigError(f"{name!r} is not the name of a shared-memory segment")
    return Source(open_safetensors([_SHARED_MEMORY / name.removeprefix("/")], "lazy").readers)


class UpdateGroup:
    """A torch.distributed group apart from the default one. Rank 0 is the trainer, and serves the rendezvous."""

    def __init__(
        self,
        master_address: str,
        master_port: int,
        rank: int,
        world_size: int,
        backend: Literal["gloo", "nccl"] = "gloo",
        group_name: str = "weight_update_group",
        timeout_s: float = 300,
    ) -> None:
        if not 0 <= rank < world_size:
            raise ConfigError(f"the rank {rank} is outside a group of {world_size}")
        if not distributed.is_backend_available(backend):
            raise ConfigError(f"this build of torch lacks the {backend} back end")
        self._device, timeout = "cuda" if backend == "nccl" else "cpu", timedelta(seconds=timeout_s)
        with _group_errors(f"cannot join the group at {master_address}:{master_port}"):
            store: Store = TCPStore(master_address, master_port, world_size, rank == 0, timeout)
            # The keys under which trainers that were written for SGLang look for their peers.
            for prefix in (group_name, f"{group_name}/", f"{self._device}/"):
                store = PrefixStore(prefix, store)
            kind = getattr(distributed, "ProcessGroupNCCL" if backend == "nccl" else "ProcessGroupGloo")
            self._group = kind(store, rank, world_size, timeout)

    def send(self, tensors: Mapping[str, torch.Tensor]) -> None:
        for name, tensor in tensors.items():
            self._broadcast(name, tensor.to(self._device).contiguous())

    def receive(
        self, names: Sequence[str], dtypes: Sequence[str], shapes: Sequence[Sequence[int]]
    ) -> dict[str, torch.Tensor]:
        if not len(set(names)) == len(names) == len(dtypes) == len(shapes):
            raise ConfigError("there must be one dtype and one shape for each name, and no name twice")
        wanted = list(map(_described, names, dtypes, shapes))
        if sum(tensor.nbytes for tensor in wanted) > system.available_memory_bytes():
            raise ConfigError("these tensors do not fit in the free RAM")
        return {
            name: self._broadcast(name, torch.empty_like(tensor, device=self._device)).cpu()
            for name, tensor in zip(names, wanted, strict=True)
        }

    def close(self) -> None:
        self._group.shutdown()

    def _broadcast(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        with _group_errors(f"the broadcast of {name} failed"):
            self._group.broadcast(tensor, 0).wait()
        return tensor


def _described(name: str, dtype: str, shape: Sequence[int]) -> torch.Tensor:
    """A tensor without memory."""
    try:
        return torch.empty(shape, dtype=vars(torch)[dtype.removeprefix("torch.")], device="meta")
    except (KeyError, RuntimeError, TypeError) as error:
        raise ConfigError(f"{name} cannot have the dtype {dtype} and the shape {list(shape)}") from error


@contextmanager
def _group_errors(what: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise ConfigError(f"{what}: {str(error).splitlines()[0]}") from error
