import contextlib
import os
import time

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # before anything imports Triton

from hicache import Engine
from hicache.tiers.stores import LOCAL_STORES
from tests.checkpoints import save_checkpoint


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return save_checkpoint(tmp_path_factory.mktemp("llama"))


@pytest.fixture(params=LOCAL_STORES)
def storage(request):
    return request.param


@pytest.fixture
def start(tiny_model, tmp_path):
    """Starts engines that share one fresh store, and closes them after the test."""
    with contextlib.ExitStack() as engines:

        def start(model=tiny_model, **options):
            defaults = {"device": "cpu", "storage_dir": tmp_path / "store", "device_cache_size": "16MB"}
            defaults["prefetch_policy"] = "wait_complete"  # the others depend on the clock
            return engines.enter_context(Engine(model, **defaults | options))

        yield start


@pytest.fixture(scope="session")
def eventually():
    def eventually(condition):
        deadline_s = time.monotonic() + 30
        while not condition():
            assert time.monotonic() < deadline_s, "the condition never came true"
            time.sleep(0.01)

    return eventually
