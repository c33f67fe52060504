"""Tells routers which pages each tier holds, over ZeroMQ, in the wire format of vLLM's KV events."""

import itertools
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import msgspec
import zmq

from hicache.config.events import KvEventsConfig
from hicache.errors import ConfigError
from hicache.radix.tree import Node
from hicache.tiers.observer import Observer
from hicache.tiers.placement import Placement
from hicache.tiers.snapshots.chains import STATE_TOKEN
from hicache.tiers.stores.shared import SharedStore

_GATHER_MS = 20  # the changes within this time go out as one batch
_LAST_WORDS_MS = 200
_SEQUENCE_BYTES = 8
_END_OF_REPLAY = [b"", b"\xff" * _SEQUENCE_BYTES, b""]


class _Place(NamedTuple):
    medium: str
    locality: str | None = None


class _Change(NamedTuple):
    place: _Place
    key: bytes
    stored: Node | None  # None if the page was removed


class _Reporter(Observer):
    """Queues the changes in one tier or store."""

    def __init__(self, place: _Place, page_size: int, changes: "deque[_Change | None]") -> None:
        self._place, self._page_size, self._changes = place, page_size, changes

    def stored(self, node: Node) -> None:
        if self._is_block(node):
            self._changes.append(_Change(self._place, node.key, node))

    def removed(self, key: bytes, node: Node | None = None) -> None:
        if not node or self._is_block(node):
            self._changes.append(_Change(self._place, key, None))

    def cleared(self) -> None:
        self._changes.append(None)

    def _is_block(self, node: Node) -> bool:
        """Routers know neither parts of pages nor snapshots of state."""
        return len(node.tokens) == self._page_size and node.tokens[0] != STATE_TOKEN


class EventPublisher:
    """Other threads only queue changes. Its own thread encodes and sends them, and never waits for a subscriber."""

    def __init__(self, config: KvEventsConfig, placement: Placement, cleanup: ExitStack) -> None:
        self._topic = config.topic.encode()
        self._changes: deque[_Change | None] = deque([None])  # whatever an earlier process announced is gone
        self._sent: deque[list[bytes]] = deque(maxlen=config.buffer_steps if config.replay_endpoint else 0)
        self._numbers = itertools.count()
        self._stopping = threading.Event()
        context = zmq.Context()
        cleanup.callback(context.destroy, _LAST_WORDS_MS)
        self._subscribers = _open(context, zmq.PUB, config.endpoint, config.binds, config.hwm)
        self._replays = None
        if config.replay_endpoint:
            self._replays = _open(context, zmq.ROUTER, config.replay_endpoint, True, 2 * (config.buffer_steps + 1))

        reporter = partial(_Reporter, page_size=placement.tree.page_size, changes=self._changes)
        for tier, medium in [(placement.device, "GPU"), (placement.host, "CPU")]:
            if tier:
                tier.observer = reporter(_Place(medium))
        if storage := placement.storage:
            for store in storage.link.stores:
                place = _Place("STORAGE", "REMOTE" if isinstance(store, SharedStore) else "LOCAL")
                store.observer = storage.writer.observers[store] = reporter(place)
        thread = threading.Thread(target=self._run, name="hicache-kv-events", daemon=True)
        thread.start()
        cleanup.callback(thread.join)
        cleanup.callback(self._stopping.set)

    def _run(self) -> None:
        while not self._stopping.wait(_GATHER_MS / 1e3):
            self._send()
            if self._replays and self._replays.poll(0):
                self._replay(self._replays)
        self._send()

    def _send(self) -> None:
        if changes := [self._changes.popleft() for _ in range(len(self._changes))]:
            batch = msgspec.msgpack.encode([time.time(), list(_events(changes)), 0])  # 0 is the data-parallel rank
            self._sent.append(frames := [self._topic, next(self._numbers).to_bytes(_SEQUENCE_BYTES), batch])
            self._subscribers.send_multipart(frames)

    def _replay(self, socket: "zmq.Socket[bytes]") -> None:
        match socket.recv_multipart():
            case [client, b"", first] if len(first) == _SEQUENCE_BYTES:
                for frames in [*(frames for frames in self._sent if frames[1] >= first), _END_OF_REPLAY]:
                    socket.send_multipart([client, b"", *frames])


def _open(context: "zmq.Context[zmq.Socket[bytes]]", kind: int, endpoint: str, binds: bool, most_queued: int) -> Any:
    socket = context.socket(kind)
    socket.sndhwm, socket.ipv6 = most_queued, "[" in endpoint
    try:
        (socket.bind if binds else socket.connect)(endpoint)
    except zmq.ZMQError as error:
        socket.close()
        raise ConfigError(f"cannot send KV events at {endpoint}: {zmq.strerror(error.errno or 0)}") from None
    return socket


def _events(changes: list[_Change | None]) -> Iterator[dict[str, Any]]:
    """Neighbouring changes of one kind become one event."""
    for _, group in itertools.groupby(changes, lambda change: change and (change.place, bool(change.stored))):
        if not (alike := list(filter(None, group))):
            yield {"type": "AllBlocksCleared"}
            continue
        place = alike[0].place
        where = {"medium": place.medium} | ({"locality": place.locality} if place.locality else {})
        if not alike[0].stored:
            yield {"type": "BlockRemoved", "block_hashes": [_block_hash(change.key) for change in alike]} | where
        for chain in _chains([change.stored for change in alike if change.stored]):
            yield _stored(chain) | where


def _chains(nodes: list[Node]) -> list[list[Node]]:
    chains: list[list[Node]] = []
    for node in nodes:
        if not chains or chains[-1][-1] is not node.parent:
            chains.append([])
        chains[-1].append(node)
    return chains


def _stored(chain: list[Node]) -> dict[str, Any]:
    parent = chain[0].parent
    return {
        "type": "BlockStored",
        "block_hashes": [_block_hash(node.key) for node in chain],
        "parent_block_hash": _block_hash(parent.key) if parent and parent.depth else None,
        "token_ids": [token for node in chain for token in node.tokens],
        "block_size": len(chain[0].tokens),
        "lora_id": None,
        "lora_name": None,
    }


def _block_hash(key: bytes) -> int:
    return int.from_bytes(key[-8:])
