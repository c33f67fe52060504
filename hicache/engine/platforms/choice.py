"""Which kind of device to run on."""

from contextlib import ExitStack

import torch

from hicache.config import ModelConfig
from hicache.engine.model import ModelInfo
from hicache.engine.platforms.interface import Platform
from hicache.errors import ConfigError


def choose_platform(config: ModelConfig, model: ModelInfo, cleanup: ExitStack) -> Platform:
    """Imports only the kernels that will run: each set needs a compiler that is slow to import."""
    if config.device == "cpu" or (config.device == "auto" and not torch.cuda.is_available()):
        from hicache.engine.platforms.cpu import CpuPlatform

        return CpuPlatform(config.threads, cleanup)
    try:
        from hicache.engine.platforms.cuda import CudaPlatform
    except ModuleNotFoundError as error:
        raise ConfigError(f"the GPU path needs {error.name}, which comes with torch's CUDA builds") from error
    return CudaPlatform(model.dtype, cleanup)
