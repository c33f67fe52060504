import random

from hicache.radix.eviction import POLICIES, EvictionOrder
from hicache.radix.keys import Namespace, page_keys
from hicache.radix.tree import RadixTree

NAMESPACE = Namespace.derive("model")


def insert(tree, tokens):
    path = []
    for start in range(0, len(tokens), tree.page_size):
        path.append(tree.insert(NAMESPACE, path[-1] if path else None, tuple(tokens[start : start + tree.page_size])))
    return path


def test_matching_agrees_with_a_scan_of_every_prompt():
    generator, tree, prompts = random.Random(0), RadixTree(4), [[0]]
    insert(tree, prompts[0])
    for _ in range(400):
        tokens = generator.choices(range(3), k=generator.randint(1, 14))
        longest = max(n for n in range(len(tokens) + 1) if any(prompt[:n] == tokens[:n] for prompt in prompts))
        path = tree.match(NAMESPACE, tokens)
        closest = (path[-1] if path else tree.roots[NAMESPACE]).closest_child(tokens[4 * len(path) :][:4])
        assert 4 * len(path) + (closest[1] if closest else 0) == longest
        prompts.append(tokens)
        insert(tree, tokens)


def test_keys_chain_from_the_root():
    tokens = [1, 2, 3, 4] * 2
    keys = page_keys(NAMESPACE.root, [*tokens, 9], 4)
    assert keys == [node.key for node in insert(RadixTree(4), tokens)]
    others = [Namespace.derive("other"), Namespace.derive("model", tenant="a"), Namespace.derive("model", salt="a")]
    assert len({*keys, *(key for other in others for key in page_keys(other.root, tokens, 4))}) == 8


def test_an_emptied_namespace_leaves_nothing_behind():
    tree = RadixTree(4)
    tree.remove(insert(tree, range(8))[0])
    assert not tree.roots


def populate(policy):
    tree, order = RadixTree(1), EvictionOrder(POLICIES[policy])
    frequent, recent = insert(tree, [1, 2]), insert(tree, [3, 4])
    for node in frequent + recent:
        order.add(node)
    for path in (frequent, frequent, recent):
        tree.touch(path)
    return order, frequent, recent


def test_policies_evict_leaves_first():
    order, frequent, recent = populate("lru")
    assert order.pop(9) == frequent[::-1] + recent[::-1]
    order, frequent, recent = populate("lfu")
    assert order.pop(9) == recent[::-1] + frequent[::-1]


def test_pages_in_use_or_kept_stay_until_let_go():
    order, frequent, recent = populate("lru")
    frequent[0].users = 1
    assert order.pop(9, keep={recent[1]}) == [frequent[1]]
    frequent[0].users = 0
    order.reconsider(frequent[0])
    assert order.pop(9) == [frequent[0], *recent[::-1]]


def test_keys_never_change():
    """Stored pages are found by these."""
    assert page_keys(NAMESPACE.root, [1, 2, 3, 4], 2)[-1].hex()[:16] == "c407998a0e48e9ba"
