"""KV events, read as a router reads them."""

import json
from collections import defaultdict

import msgspec
import pytest
import zmq

from hicache import ConfigError
from tests import services
from tests.checkpoints import OTHERS, PAGE_BYTES, PARAMS, PROMPT


class Event(msgspec.Struct, tag=True, forbid_unknown_fields=True):
    """These have the fields that vLLM 0.36 requires, and its `locality`."""


class BlockStored(Event):
    block_hashes: list[int]
    parent_block_hash: int | None
    token_ids: list[int]
    block_size: int
    lora_id: int | None
    medium: str | None
    lora_name: str | None
    locality: str | None = None


class BlockRemoved(Event):
    block_hashes: list[int]
    medium: str | None
    locality: str | None = None


class AllBlocksCleared(Event):
    pass


Batch = tuple[float, list[BlockStored | BlockRemoved | AllBlocksCleared], int]


class Router:
    """Follows the events from the first, as replayed."""

    def __init__(self, context, replay_endpoint):
        self.prompts, self.tiers, self.batches, self.clearings = {None: []}, defaultdict(set), [], 0
        self._socket = context.socket(zmq.DEALER)
        self._socket.connect(replay_endpoint)

    def catch_up(self):
        self._socket.send_multipart([b"", len(self.batches).to_bytes(8)])
        while (frames := self._socket.recv_multipart()) != [b"", b"", (-1).to_bytes(8, signed=True), b""]:
            assert int.from_bytes(frames[2]) == len(self.batches)
            self.batches.append(frames[1:])
            for event in msgspec.msgpack.decode(frames[3], type=Batch)[1]:
                self._apply(event)
        return {tier: len(blocks) for tier, blocks in self.tiers.items() if blocks}

    def matched_tokens(self, prompt):
        held = [self.prompts[block] for blocks in self.tiers.values() for block in blocks]
        return max((len(tokens) for tokens in held if prompt[: len(tokens)] == tokens), default=0)

    def _apply(self, event):
        if isinstance(event, AllBlocksCleared):
            self.tiers.clear()
            self.clearings += 1
            return
        blocks = self.tiers[event.locality or event.medium]
        if isinstance(event, BlockRemoved):
            blocks.difference_update(event.block_hashes)
            return
        assert len(event.token_ids) == event.block_size * len(event.block_hashes) and blocks.isdisjoint(
            event.block_hashes
        )
        blocks.update(event.block_hashes)
        for count, block in enumerate(event.block_hashes, start=1):
            self.prompts[block] = self.prompts[event.parent_block_hash] + event.token_ids[: count * event.block_size]


@pytest.fixture
def context():
    context = zmq.Context()
    context.setsockopt(zmq.RCVTIMEO, 30_000)
    yield context
    context.destroy(0)


@pytest.fixture
def endpoints():
    addresses = [f"tcp://127.0.0.1:{port}" for port in services.free_ports(2)]
    return dict(zip(["endpoint", "replay_endpoint"], addresses, strict=True))


@pytest.mark.parametrize("write_policy", ["write_through", "write_back"])
def test_a_router_knows_what_each_tier_holds(start, context, endpoints, eventually, write_policy):
    def agree():
        stats = engine.cache_stats()["tiers"]
        pages = {"GPU": stats["device"], "CPU": stats["host"], "LOCAL": stats["storage"]}
        return router.catch_up() == {tier: one["cached_pages"] for tier, one in pages.items() if one["cached_pages"]}

    sizes = {"device_cache_size": 25 * PAGE_BYTES, "host_cache_size": 40 * PAGE_BYTES, "storage_size": "1.3MB"}
    engine = start(kv_events_config=endpoints | {"bind": True}, write_policy=write_policy, **sizes)
    router, prompts = Router(context, endpoints["replay_endpoint"]), [prompt[:288] for prompt in OTHERS]
    for prompt in prompts:
        engine.warm(prompt)
    eventually(agree)
    assert router.tiers.keys() == {"GPU", "CPU", "LOCAL"} and engine.cache_stats()["tiers"]["storage"]["evicted_pages"]
    for prompt in prompts:
        assert router.matched_tokens(prompt) == engine.lookup([*prompt, 3]).cached_tokens
    engine.purge(prompts[-1])
    eventually(agree)
    assert router.matched_tokens(prompts[-1]) == 0
    engine.clear_storage()
    eventually(agree)
    assert router.clearings == 2 and router.tiers["CPU"]


def test_events_reach_a_subscriber_that_listens_and_name_the_shared_store(
    start, context, endpoints, eventually, valkey_url
):
    subscriber = context.socket(zmq.SUB)
    subscriber.subscribe("kv@")
    subscriber.bind(endpoints["endpoint"])
    settings = endpoints | {"enable_kv_cache_events": True, "publisher": "zmq", "topic": "kv@pod@model"}
    engine = start(kv_events_config=json.dumps(settings), storage=valkey_url)
    router = Router(context, endpoints["replay_endpoint"])
    eventually(
        lambda: engine.flush_cache() or engine.generate([PROMPT], PARAMS, tenant="events") and subscriber.poll(100)
    )
    eventually(lambda: router.catch_up() == {"GPU": 19, "REMOTE": 19})
    assert (frames := subscriber.recv_multipart()) in router.batches and frames[0] == b"kv@pod@model"
    engine.purge(all=True, tenant="events")
    eventually(lambda: router.catch_up() == {})


def test_settings_that_cannot_work_are_refused(start, endpoints):
    start(kv_events_config=endpoints)
    for settings, cause in [(endpoints, "Address already in use"), ("{", "kv_events_config"), ({"topik": ""}, "topik")]:
        with pytest.raises(ConfigError, match=cause):
            start(kv_events_config=settings)
