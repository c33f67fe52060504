from contextlib import ExitStack

import pytest
import torch

from hicache.config import ModelConfig
from hicache.engine.model import ModelInfo
from hicache.engine.platforms.cpu import CpuPlatform
from hicache.engine.weights import Weights
from hicache.kernels.interface import Span, StepLimits
from hicache.kernels.reference import ReferenceBackend
from tests.checkpoints import random_tokens

PROMPT = random_tokens(40, seed=0)


class Loaded:
    """A model below the engine."""

    def __init__(self, model, platform, tensors=None, **options):
        self.info = ModelInfo.load(ModelConfig(model=str(model), **options))
        self.weights, spec = Weights(self.info, platform, tensors), self.info.spec
        layout = spec.page_layout(16, torch.float16)
        pages = torch.zeros(13, layout.page_bytes, dtype=torch.uint8)
        self._step = platform.backend.prepare(self.weights.decoder, layout, pages, StepLimits(120, 3, 48))

    def logits(self, *adapters):
        """[sequences, PROMPT, vocabulary], with a sequence for each adapter slot."""
        tables = [[3 * index + page for page in range(3)] for index in range(4)]
        spans = [
            Span(PROMPT, 0, table, len(PROMPT), slot) for slot, table in zip(adapters or [None], tables, strict=False)
        ]
        return self._step(spans).logits.clone().unflatten(0, (len(spans), -1))


@pytest.fixture
def load():
    """With `reference`, no kernel has to be compiled for the model's shape and encoding."""
    with ExitStack() as cleanup:

        def load(model, reference=False, **options):
            platform = CpuPlatform(2, cleanup)
            platform.backend = ReferenceBackend() if reference else platform.backend
            return Loaded(model, platform, **options)

        yield load


def assert_same(left, right):
    assert left.weights.digest == right.weights.digest
    assert torch.equal(left.logits(), right.logits())


def assert_like(logits, model, tolerance=0.03):
    with torch.no_grad():
        torch.testing.assert_close(logits, model(torch.tensor([PROMPT])).logits[0].float(), atol=tolerance, rtol=0)
