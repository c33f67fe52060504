"""Runs one workload on servers of its own, with ever more tiers."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from hicache import system
from hicache.bench.client import Client
from hicache.bench.report import Summary
from hicache.bench.servers import HICACHE_SERVE, running

_DEVICE_SHARE, _HOST_SHARE = 0.2, 0.5  # of all that the workload would leave in a cache
_SPARE_TOKENS = 64


@dataclass(frozen=True)
class Comparison:
    model: str
    api_key: str
    serve_flags: list[str]
    write_policies: list[str]
    clients: int  # how many requests the device should hold at once
    device_size: str | None
    host_size: str | None
    storage_dir: Path | None

    def run(self, measure: Callable[[str, Client], Summary]) -> list[Summary]:
        """Sizes that were not given come from the run without a cache, so that every tier has work."""
        flags = ["--no-prefix-cache", *(["--device-cache-size", self.device_size] if self.device_size else [])]
        runs = [self._serve("no cache", flags, measure)]
        tier, samples = runs[0]["tiers"]["device"], runs[0]["samples"]
        token_bytes = tier["capacity_bytes"] / tier["capacity_tokens"]
        lengths = [sample["prompt_tokens"] + sample["completion_tokens"] for sample in samples]
        unique_tokens = sum(lengths) - sum(sample["ideal_cached_tokens"] for sample in samples)
        device_tokens = max(_DEVICE_SHARE * unique_tokens, self.clients * (max(lengths) + _SPARE_TOKENS))
        device_tokens = min(device_tokens, tier["capacity_tokens"])
        host_tokens = min(
            max(_HOST_SHARE * unique_tokens, 1.5 * device_tokens), system.available_memory_bytes() / 2 / token_bytes
        )
        device = ["--device-cache-size", self.device_size or str(int(device_tokens * token_bytes))]
        host = ["--host-cache-size", self.host_size or str(int(host_tokens * token_bytes))]

        runs.append(self._serve("device", [*device, "--host-cache-size", "0", "--storage", "none"], measure))
        parent = system.storage_directory(self.storage_dir)  # a temporary folder may be RAM
        parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        for policy in self.write_policies:
            flags, words = [*device, *host, "--write-policy", policy], policy.replace("_", " ")
            runs.append(self._serve(f"device + host, {words}", [*flags, "--storage", "none"], measure))
            with tempfile.TemporaryDirectory(prefix="bench-", dir=parent) as folder:
                runs.append(self._serve(f"all tiers, {words}", [*flags, "--storage-dir", folder], measure))
        return runs

    def _serve(self, name: str, flags: list[str], measure: Callable[[str, Client], Summary]) -> Summary:
        with running([*HICACHE_SERVE, self.model, *self.serve_flags, *flags]) as server:
            client = Client(server.url, "", self.api_key)
            return measure(name, client) | {"flags": flags, "tiers": client.get("/v1/cache/stats")["tiers"]}
