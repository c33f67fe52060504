import functools

import pytest

from tests.checkpoints import PARAMS


@pytest.fixture
def start_on(start, storage):
    """`start`, once for each store."""
    return functools.partial(start, storage=storage)


@pytest.fixture
def check(start):
    """Runs prompts, compares them with the cache off and one at a time, and returns their hits."""
    cold_engine = functools.cache(lambda dtype: start(no_prefix_cache=True, kv_cache_dtype=dtype))

    def check(engine, *prompts, params=PARAMS, kv_cache_dtype="auto", **options):
        results = engine.generate(prompts, params, **options)
        for prompt, result in zip(prompts, results, strict=True):
            [expected] = cold_engine(kv_cache_dtype).generate([prompt], params)
            assert expected.cached_tokens == 0
            assert (result.token_ids, result.logprobs) == (expected.token_ids, expected.logprobs)
        hits = [{tier: n for tier, n in result.cached_tokens_by_tier.items() if n} for result in results]
        return hits if len(hits) > 1 else hits[0]

    return check
