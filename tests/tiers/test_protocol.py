"""What every store must do. The shared ones run against real servers."""

import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest

from hicache.tiers.stores import LOCAL_STORES
from hicache.tiers.stores.schemes import open_shared_store
from tests.tiers.pages import chain, read, write


@pytest.fixture(params=[*LOCAL_STORES, "valkey", "valkey_cluster", "s3"])
def open_store(request, tmp_path):
    """Each call opens the same store anew, as another server would."""

    def open_store():
        if request.param in LOCAL_STORES:
            return stores.enter_context(closing(LOCAL_STORES[request.param](tmp_path)))
        return stores.enter_context(closing(open_shared_store(request.getfixturevalue(f"{request.param}_url"), None)))

    with ExitStack() as stores:
        open_store().clear()
        stores.close()
        yield open_store


def test_branches_that_one_server_writes_are_there_for_another(open_store):
    store, trunk, branch = open_store(), chain(range(9)), chain([0, 1, 2, 20, 21])
    assert (write(store, trunk[:4]), write(store, trunk, 4), write(store, branch)) == (4, 5, 5)
    store = open_store()
    assert (read(store, trunk), read(store, branch), read(store, chain([0, 1, 30]))) == (9, 5, 2)
    assert (read(store, trunk[5:]), read(store, chain([1, 2]))) == (4, 0)
    assert [store.count_present(keys) for keys in (branch, trunk[8:], chain([0, 5]), chain([5]))] == [5, 1, 1, 0]


def test_a_discarded_page_is_a_miss_until_it_is_written_again(open_store):
    store, keys = open_store(), chain(range(6))
    write(store, keys)
    store.discard(keys[2:])
    assert (read(store, keys), store.count_present(keys)) == (2, 2)
    assert (write(store, keys, 2), read(store, keys)) == (4, 6)


def test_deleting_a_prefix_spares_what_another_prompt_needs(open_store):
    store, other = open_store(), chain([0, 1, 9])
    for keys in (chain([0, 1, 2, 3, 4]), chain([0, 1, 2, 3, 5]), other):
        write(store, keys)
    assert (store.delete_prefix(chain([0, 1, 2, 3])), read(store, other)) == (4, 3)
    assert store.count_present(chain([0, 1, 2, 3, 5])[4:]) == 0
    assert store.delete_prefix(chain([0, 1, 9, 9, 9])) == 3, "a prefix that is only partly stored goes too"


def test_deleting_reaches_the_pages_beyond_a_lost_one(open_store):
    store, keys = open_store(), chain(range(6))
    write(store, keys)
    store.discard(keys[3:])
    store.delete_prefix(keys[:2])
    write(store, keys[:4])
    assert read(store, keys) == 4


def test_deleting_a_root_or_a_tenant_spares_the_others(open_store):
    store = open_store()
    chains = [chain(range(2), bytes([index]) * 32, bytes([index // 3]) * 16) for index in range(4)]
    for keys in chains:
        write(store, keys)
    assert (store.delete_prefix(chains[0][:0]), store.delete_prefix(chains[0][:0])) == (2, 0)
    assert [read(store, keys) for keys in chains] == [0, 2, 2, 2]
    assert store.delete_tenant(chains[0].tenant) == 4
    assert [read(store, keys) for keys in chains] == [0, 0, 0, 2]
    assert (store.clear(), read(store, chains[3]), write(store, chains[3])) == (2, 0, 2)


def test_threads_and_servers_may_write_the_same_pages_at_once(open_store):
    def work(seed):
        generator = random.Random(seed)
        keys, store = chain(generator.choices(range(2), k=5)), generator.choice(stores)
        return write(store, keys), read(generator.choice(stores), keys)

    stores = [open_store(), open_store()]
    with ThreadPoolExecutor(3) as threads:
        assert set(threads.map(work, range(6))) == {(5, 5)}
