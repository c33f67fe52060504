import random
import threading

from hicache.tiers.stores import LOCAL_STORES
from hicache.tiers.stores.index import _leaf_key
from hicache.tiers.stores.protocol import StoreLimits
from tests.tiers.pages import chain, write

PAGE_BYTES = 32 << 10


def test_the_table_of_leaves_follows_every_change(storage, tmp_path):
    store, generator = LOCAL_STORES[storage](tmp_path, StoreLimits(1_500_000)), random.Random(0)
    actions = [
        *[lambda run: write(store, run, page_bytes=PAGE_BYTES)] * 4,
        lambda run: store.touch(run[-1], generator.randrange(5)),
        lambda run: store.pin(run[0], 0.01),
        lambda run: store.discard(run[-1:]),
        store.delete_prefix,
    ]
    runs = [chain(generator.choices(range(3), k=generator.randint(1, 9))) for _ in range(40)]
    for _ in range(400):
        generator.choice(actions)(generator.choice(runs))
        with store._transaction() as index:
            leaves = {_leaf_key(key, index.get(key)) for key in index.records.scan() if not any(index.children(key))}
            assert set(index._leaves.scan()) == leaves
    assert store.usage().evicted_pages > 0
    store.close()


def test_closing_waits_for_a_reader_that_is_inside_the_map(storage, tmp_path):
    store, run = LOCAL_STORES[storage](tmp_path, StoreLimits()), chain([1])
    write(store, run)
    with store._transaction() as index:
        closing = threading.Thread(target=store.close)
        closing.start()
        closing.join(0.2)
        assert closing.is_alive() and index.get(run[0])
    closing.join()
