"""A model's description: everything but the weights."""

import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig

from hicache.config import ModelConfig
from hicache.engine.byte_tokenizer import byte_tokenizer
from hicache.engine.tokenizer import Tokenizer
from hicache.errors import ConfigError
from hicache.loader.folder import MODEL_FILES, TOKENIZER_FILES, find_folder, read_json
from hicache.models.families import family
from hicache.models.shapes import SHAPES
from hicache.models.spec import ModelSpec

_NEUTRAL_SAMPLING = {"temperature": 1.0, "top_k": 0, "top_p": 1.0}
_SAMPLING_SETTINGS = (*_NEUTRAL_SAMPLING, "min_p", "typical_p", "repetition_penalty")


@dataclass(frozen=True)
class ModelInfo:
    weights_folder: Path | None  # None for dummy weights
    spec: ModelSpec
    dtype: torch.dtype
    context_tokens: int
    tokenizer: Tokenizer
    eos_tokens: frozenset[int]
    sampling_defaults: dict[str, Any]  # temperature, top_k, top_p, and what else generation_config.json sets

    @staticmethod
    def load(config: ModelConfig) -> "ModelInfo":
        is_dummy = config.load_format == "dummy"
        folder, generation = None, {}
        if is_dummy and config.model in SHAPES:
            settings = copy.deepcopy(SHAPES[config.model])
        else:
            folder = find_folder(config.model, config.revision, TOKENIZER_FILES if is_dummy else MODEL_FILES)
            settings = read_json(folder / "config.json")
            if (folder / "generation_config.json").exists():
                generation = read_json(folder / "generation_config.json")
        spec, architecture = _read_architecture(config.model, settings)
        tokenizer = _load_tokenizer(config, folder, spec.vocab_size)
        eos = generation.get("eos_token_id", settings.get("eos_token_id"))
        eos_tokens = {*(eos if isinstance(eos, list) else [eos]), tokenizer.eos_token}
        defaults = {name: generation[name] for name in _SAMPLING_SETTINGS if generation.get(name) is not None}
        if generation.get("do_sample") is False:
            defaults["temperature"] = 0.0
        return ModelInfo(
            None if is_dummy else folder,
            spec,
            architecture.dtype or torch.bfloat16,
            architecture.max_position_embeddings,
            tokenizer,
            frozenset(token for token in eos_tokens if token is not None),
            _NEUTRAL_SAMPLING | defaults,
        )


def _read_architecture(name: str, settings: dict[str, Any]) -> tuple[ModelSpec, Any]:
    to_spec = family(settings.get("model_type"))
    if settings.get("quantization_config"):
        raise ConfigError(f"{name} is quantised, which is not supported")
    try:
        architecture = AutoConfig.for_model(**settings)
    except Exception as error:  # its validation errors share no narrower base
        raise ConfigError(f"the config.json of {name} is not valid: {' '.join(str(error).split())}") from error
    return to_spec(architecture), architecture


def _load_tokenizer(config: ModelConfig, folder: Path | None, vocab_size: int) -> Tokenizer:
    if config.tokenizer:
        folder = find_folder(config.tokenizer, None, TOKENIZER_FILES)
    elif not folder or (config.load_format == "dummy" and not any(folder.glob("tokenizer*"))):
        return Tokenizer(byte_tokenizer(vocab_size), config.chat_template)
    return Tokenizer.load(folder, config.chat_template)
