"""Each wait between streams, with the other side as early or as late as it can be."""

import random
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from hicache import ConfigError
from hicache.layout import PageLayout
from hicache.tiers.cuda import CudaPages, PinnedPages
from hicache.workers import Workers
from tests.cuda.interpreted import InterpretedDevice
from tests.simulator import LateExecutor

pytestmark = [pytest.mark.triton, pytest.mark.skipif(torch.cuda.is_available(), reason="needs the interpreter")]

LAYOUT = PageLayout(2, 1, 32, 16, torch.float16)


def pools(eager_copies):
    """Device page i holds the value i, and host page i holds 10 + i."""
    device = InterpretedDevice()
    device.eager_copy_chance = eager_copies
    pages, host = CudaPages(device, LAYOUT, 3, Workers(1, "hicache-events")), PinnedPages(device, LAYOUT, 3)
    for page in range(3):
        pages.tensor[:, page] = page
        host.tensor.view(torch.float16)[page] = 10 + page
    return device, pages, host


def write_from_storage(pages, host):
    pages.fence()()
    pages.write([0], host.rows[:1])


@pytest.mark.parametrize(
    ("overwrite", "value"),
    [
        (lambda pages, host: pages.load(host, [0], [0]), 10),
        (lambda pages, _: pages.copy(2, 0), 2),
        (write_from_storage, 10),
    ],
    ids=["load", "copy", "storage"],
)
def test_a_page_is_not_overwritten_under_a_step_that_is_still_running(overwrite, value):
    device, pages, host = pools(eager_copies=True)
    device.compute.submit(lambda: pages.tensor[:, 0].fill_(-1))
    overwrite(pages, host)
    device.synchronize()
    assert pages.tensor[:, 0].unique().tolist() == [value]


def test_a_step_gets_each_layer_as_it_arrives():
    _, pages, host = pools(eager_copies=False)
    pages.copy(2, 1)
    pages.load(host, [0], [0])
    first, second = pages.take_layer_loads()
    first.wait()
    assert pages.tensor[:, :2, 0, 0].tolist() == [[10, 2], [0, 2]]
    second.wait()
    assert pages.tensor[:, 0].unique().tolist() == [10]
    assert pages.take_layer_loads() == []


def test_a_page_is_not_read_out_before_it_has_arrived():
    _, pages, host = pools(eager_copies=False)
    pages.copy(2, 0)
    pages.offload([0], host, [1]).result()
    pages.copy(2, 1)
    pages.read([1], host.rows[2:])
    assert np.unique(host.rows[1:].view(np.float16)).tolist() == [2]


def test_storage_does_not_overwrite_the_source_of_a_pending_copy():
    device, pages, host = pools(eager_copies=False)
    pages.copy(0, 1)
    write_from_storage(pages, host)
    device.synchronize()
    assert pages.tensor[:, 1].unique().tolist() == [0]


def test_the_host_pool_is_pinned_ahead_in_the_background_and_stops_growing_on_failure():
    device, layout = InterpretedDevice(), PageLayout(32, 8, 128, 16, torch.bfloat16)  # 2 MiB
    pinner = LateExecutor(random.Random(0), in_order=True)
    host = PinnedPages(device, layout, 5000, pinner)
    assert (host.usable_pages(130), device.pinned_bytes) == (2048, 4 << 30)
    pinner.run(chance=1)
    assert host.usable_pages(1000) == 2304
    device.pin = Mock(side_effect=ConfigError("no"))
    pinner.run(chance=1)
    assert (host.usable_pages(4000), host.capacity, pinner.jobs) == (2304, 2304, [])
