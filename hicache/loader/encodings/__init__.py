"""Each encoding turns a module's tensors into one of the forms in `kernels/forms.py`."""

from collections.abc import Callable
from typing import Any

from hicache.errors import ConfigError
from hicache.loader.encodings.bitsandbytes import BitsAndBytes
from hicache.loader.encodings.compressed_tensors import CompressedTensors
from hicache.loader.encodings.floats import Fp8, ModelOpt, Mxfp4
from hicache.loader.encodings.ggml import Ggml
from hicache.loader.encodings.integers import Awq, Gptq
from hicache.loader.encodings.module import Encoding

_ENCODINGS: dict[str, Callable[[dict[str, Any]], Encoding]] = {
    "awq": Awq.of,
    "bitsandbytes": BitsAndBytes.of,
    "compressed-tensors": CompressedTensors.of,
    "fp8": Fp8.of,
    "gguf": lambda _: Ggml(),
    "gptq": Gptq.of,
    "modelopt": ModelOpt.of,
    "mxfp4": lambda _: Mxfp4(),
}


def encoding_of(config: dict[str, Any] | None) -> Encoding | None:
    """From a config's `quantization_config`."""
    if not config:
        return None
    method = config.get("quant_method")
    if method not in _ENCODINGS:
        raise ConfigError(f"the quantisation {method!r} is not supported; these are: {', '.join(_ENCODINGS)}")
    try:
        return _ENCODINGS[method](config)
    except (AttributeError, KeyError, TypeError) as error:
        raise ConfigError(f"the quantization_config of this {method} model is not valid: {error!r}") from error
