"""Mixed load on small tiers, with aborts, adapter swaps, purges and damaged page files.

Every answer is compared with that of a server without a cache. It exits with 1 on a wrong answer, an error or a hang.
"""

import functools
import json
import random
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import httpx
import psutil
import typer

from hicache.bench.servers import HICACHE_SERVE, running

_HANG_S = 120
_REPORTS = 10
_DOCUMENTS = [random.Random(seed).choices(range(3, 250), k=600) for seed in range(24)]
_SETTINGS: list[dict[str, Any]] = [
    {"temperature": 0},
    {"seed": 1, "top_p": 0.9, "frequency_penalty": 0.3, "n": 2},
    {"seed": 2, "regex": "[a-f]{12}"},
    {"beam_width": 2},
]
_ACTIONS = {"ask": 800, "abort": 120, "warm": 20, "lookup": 20, "purge": 15, "flush": 8, "swap": 8, "damage": 9}


class Soak:
    def __init__(self, url: str, cold_url: str, store: Path, adapters: list[str]) -> None:
        self.counts: Counter[str] = Counter()
        self._http, self._cold = (
            httpx.Client(base_url=one, timeout=None, event_hooks={"response": [_check]}) for one in (url, cold_url)
        )
        self._store, self._adapters = store, adapters
        self._cold_answer = functools.cache(lambda body: _answers(self._cold.post("/v1/completions", content=body)))
        for adapter in adapters:
            _load(self._cold, adapter, adapter)
        _load(self._http, "swapped", adapters[0])

    def act(self, generator: random.Random) -> None:
        [action] = generator.choices(list(_ACTIONS), list(_ACTIONS.values()))
        document = generator.choice(_DOCUMENTS[: generator.choice([3, 24])])[: generator.choice([40, 333, 600])]
        body = {"prompt": [*document, generator.randrange(3, 6)], "max_tokens": 16, "logprobs": 1}
        getattr(self, f"_{action}")(body | generator.choice(_SETTINGS), generator)
        self.counts[action] += 1

    def stats(self) -> dict[str, Any]:
        return self._http.get("/v1/cache/stats").json()

    def _ask(self, body: dict[str, Any], generator: random.Random) -> None:
        model = generator.choice([None, "swapped"])
        candidates = [*self._adapters] if model else [None]
        answers = _answers(self._http.post("/v1/completions", json=body | {"model": model}))
        if all(answers != self._cold_answer(json.dumps(body | {"model": one})) for one in candidates):
            raise ValueError(f"a wrong answer to {body}")

    def _abort(self, body: dict[str, Any], generator: random.Random) -> None:
        with self._http.stream("POST", "/v1/completions", json=body | {"stream": True, "max_tokens": 200}):
            time.sleep(generator.random() * 0.05)

    def _warm(self, body: dict[str, Any], _: random.Random) -> None:
        self._http.post("/v1/cache/warm", json=body)

    def _lookup(self, body: dict[str, Any], _: random.Random) -> None:
        self._http.post("/v1/cache/lookup", json=body)

    def _purge(self, body: dict[str, Any], generator: random.Random) -> None:
        self._http.post("/v1/cache/purge", json={"all": True} if generator.random() < 0.1 else body)

    def _flush(self, *_: object) -> None:
        self._http.post("/flush_cache")

    def _swap(self, _: object, generator: random.Random) -> None:
        _load(self._http, "swapped", generator.choice(self._adapters))

    def _damage(self, _: object, generator: random.Random) -> None:
        with (
            suppress(FileNotFoundError, IndexError),
            (path := generator.choice(list(self._store.rglob("*.kv")))).open("r+b") as file,
        ):
            file.seek(generator.randrange(path.stat().st_size + 1))
            harms: list[Callable[[], object]] = [
                lambda: file.write(generator.randbytes(9000)),
                file.truncate,
                path.unlink,
            ]
            generator.choice(harms)()


def _check(response: httpx.Response) -> None:
    if response.is_error:
        raise ValueError(f"{response.url.path} answered {response.status_code}: {response.read().decode()}")


def _load(http: httpx.Client, name: str, adapter: str) -> None:
    http.post("/load_lora_adapter", json={"lora_name": name, "lora_path": adapter})


def _answers(response: httpx.Response) -> list[Any]:
    return response.json()["choices"]


def watch(soak: Soak, server: psutil.Process, clients: int, seconds: int) -> None:
    idle_s, failures, stopping = [0] * clients, list[Exception](), threading.Event()

    def keep_acting(client: int) -> None:
        generator = random.Random(client)
        try:
            while not stopping.is_set():
                soak.act(generator)
                idle_s[client] = 0
        except (ValueError, httpx.HTTPError) as error:
            failures.append(error)

    threads = [threading.Thread(target=keep_acting, args=[client], daemon=True) for client in range(clients)]
    for thread in threads:
        thread.start()
    for second in range(1, seconds + 1):
        time.sleep(1)
        for client in range(clients):
            idle_s[client] += 1
        if failures or max(idle_s) > _HANG_S:
            raise SystemExit(f"after {second} s: {failures[0] if failures else 'a request hangs'}")
        if second % max(seconds // _REPORTS, 1) == 0:
            held = (
                f"{server.memory_info().rss >> 20} MiB, {server.num_threads()} threads, {server.num_fds()} descriptors"
            )
            typer.echo(f"{second} s: {soak.counts.total()} calls, {held}")
    stopping.set()
    for thread in threads:
        thread.join(_HANG_S)
        if thread.is_alive():
            raise SystemExit("a request hangs")


def main(
    model: str,
    adapter: Annotated[list[str], typer.Option(help="Give two LoRA adapters for the model.")],
    minutes: float = 30,
    clients: int = 12,
    tier_size: Annotated[
        int, typer.Option(help="The device pool in MB; the host has twice that, and storage ten times.")
    ] = 3,
) -> None:
    with tempfile.TemporaryDirectory(dir=".", prefix=".bench-") as store:
        sizes = [
            f"--{name}-size={tier_size * times}MB"
            for name, times in [("device-cache", 1), ("host-cache", 2), ("storage", 10)]
        ]
        serve = [*HICACHE_SERVE, model, "--threads", "1"]
        with (
            running([*serve, *sizes, "--storage-dir", store]) as server,
            running([*serve, "--no-prefix-cache", "--speculation=off"]) as cold,
        ):
            soak = Soak(server.url, cold.url, Path(store), adapter)
            watch(soak, psutil.Process(server.process.pid), clients, round(minutes * 60))
            time.sleep(2)  # the last aborts
            stats = soak.stats()
    typer.echo(f"{dict(soak.counts)}\nhits: {stats['cached_tokens_by_tier']}\nstorage: {stats['tiers']['storage']}")
    if stats["running_requests"] or stats["waiting_requests"] or stats["tiers"]["device"]["pages_in_use"]:
        raise SystemExit("requests or pages are still held")


if __name__ == "__main__":
    typer.run(main)
