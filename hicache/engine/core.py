"""A running engine, which `Engine` and `AsyncEngine` both wrap."""

import os
import weakref
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import ExitStack
from typing import Any

import torch

from hicache.config import Config
from hicache.engine.activity import Activity
from hicache.engine.assembly import assemble
from hicache.engine.generation import Generation
from hicache.engine.intake import Intake
from hicache.engine.model import ModelInfo
from hicache.engine.output import Sink
from hicache.engine.request import CacheOptions, Request
from hicache.engine.variants import Variants
from hicache.engine.weights import Weights
from hicache.radix.keys import Namespace
from hicache.workers import Workers

Tensors = Mapping[str, torch.Tensor]
WeightSource = str | os.PathLike[str] | Tensors | Callable[[], Tensors]


class Core:
    def __init__(self, config: Config) -> None:
        self.config = config
        self.model_name = config.model.served_model_name or config.model.model
        self.model = ModelInfo.load(config.model)
        self.tokenizer = self.model.tokenizer
        with ExitStack() as cleanup:
            self.activity = Activity(config.scheduler.trace_file, config.cache.page_size, cleanup)
            self.slow_intake = cleanup.enter_context(Workers(2, "hicache-grammar"))
            changer = cleanup.enter_context(Workers(1, "hicache-weights"))
            assembly = assemble(config, self.model, cleanup)
            self.loop, self.context_tokens = assembly.loop, assembly.context_tokens
            self.variants = Variants(assembly.weights, assembly.settings, self.loop, changer)
            cleanup.callback(self.variants.close)
            cleanup.callback(self.loop.stop)
            self.intake = Intake(config, self.model, self.context_tokens, self.variants)
            # Also runs at exit, so that write-back loses nothing in a program that never closes it.
            self.close = weakref.finalize(self, cleanup.pop_all().close)

    @property
    def weights(self) -> Weights:
        return self.variants.weights

    def update_weights(self, source: WeightSource, **options: Any) -> Future[str]:
        """From a whole checkpoint, where `options` are settings such as `revision`; or from any of its tensors."""
        if isinstance(source, Mapping):
            return self.variants.update(lambda: source, complete=False)
        if callable(source):
            return self.variants.update(source, complete=False)
        config = Config.from_options(model=os.fspath(source), max_model_len=self.config.model.max_model_len, **options)
        return self.variants.update(lambda: self.model.open_replacement(config.model), complete=True)

    def namespace(self, options: CacheOptions) -> Namespace:
        return self.variants.bind(options).namespace

    def submit(self, request: Request, sink: Sink) -> Generation:
        """`sink` gets each piece of each choice, or an error, on the engine's thread."""
        return Generation(request, self.activity.watch(request, sink), self.tokenizer, self.variants, self.loop)
