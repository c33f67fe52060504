import pytest
import torch

from hicache.kernels.cuda import sampling
from hicache.kernels.sampling import Draws
from hicache.sampler.packing import pack, unpack
from tests.sampler import checks

pytestmark = pytest.mark.triton


@pytest.fixture
def sample(device):
    def sample(logits, draws):
        rows = torch.from_numpy(logits).to(device.torch_device).expand(len(draws), -1)
        results = sampling.sample(rows, Draws(*map(device.upload, pack(draws, len(logits)))))
        return unpack(draws, *(tensor.cpu().numpy() for tensor in results))

    return sample


@pytest.mark.parametrize("filters", checks.FILTERS, ids=str)
def test_filters_keep_what_transformers_keeps(sample, filters):
    for kind, size in [("ties", 4500), ("masked", 777)]:
        checks.check_filters(sample, checks.random_logits(kind, 0, size), filters, probes=2)


def test_biases_penalties_and_masks_come_before_the_filters(sample):
    checks.check_edits(sample)


def test_extreme_settings_and_logits(sample):
    checks.check_extremes(sample)
