"""Loading a model's weights onto a platform."""

from typing import Any

import torch

from hicache import progress
from hicache.engine.model import ModelInfo
from hicache.engine.platforms.interface import Platform
from hicache.errors import ConfigError
from hicache.loader.dummy import DummySource
from hicache.loader.safetensors import SafetensorsSource
from hicache.models.decoder import Decoder


def load_weights(model: ModelInfo, platform: Platform) -> tuple[Decoder[Any], str]:
    source: SafetensorsSource | DummySource
    if model.weights_folder:
        source = SafetensorsSource(model.weights_folder)
    else:
        source = DummySource(model.dtype, platform.torch_device, platform.device_name)
    try:
        with progress.if_slow("Loading the weights", after_s=3):
            return Decoder(model.spec, source, platform.backend), source.finish()
    except torch.OutOfMemoryError as error:
        raise ConfigError(f"the weights do not fit in the free memory of {platform.device_name}") from error
