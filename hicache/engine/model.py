"""A model's description: everything in its folder but the weights."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import AutoConfig

from hicache.config import ModelConfig
from hicache.engine.tokenizer import Tokenizer
from hicache.errors import ConfigError
from hicache.loader.folder import MODEL_FILES, TOKENIZER_FILES, find_folder, read_json
from hicache.models.families import family
from hicache.models.spec import ModelSpec


@dataclass(frozen=True)
class ModelInfo:
    folder: Path
    spec: ModelSpec
    context_tokens: int
    tokenizer: Tokenizer
    eos_tokens: frozenset[int]
    sampling_defaults: dict[str, Any]  # temperature, top_k and top_p

    @staticmethod
    def load(config: ModelConfig) -> "ModelInfo":
        folder = find_folder(config.model, config.revision, MODEL_FILES)
        settings = read_json(folder / "config.json")
        to_spec = family(settings.get("model_type"))
        if settings.get("quantization_config"):
            raise ConfigError(f"{config.model} is quantised, which is not supported")
        try:
            architecture = AutoConfig.for_model(**settings)
        except Exception as error:  # its validation errors share no narrower base
            raise ConfigError(f"{folder / 'config.json'} is not valid: {' '.join(str(error).split())}") from error
        tokenizer_folder = find_folder(config.tokenizer, None, TOKENIZER_FILES) if config.tokenizer else folder
        tokenizer = Tokenizer(tokenizer_folder, config.chat_template)

        generation_path = folder / "generation_config.json"
        generation = read_json(generation_path) if generation_path.exists() else {}
        eos = generation.get("eos_token_id", settings.get("eos_token_id"))
        eos_tokens = {*(eos if isinstance(eos, list) else [eos]), tokenizer.eos_token}
        neutral = {"temperature": 1.0, "top_k": 0, "top_p": 1.0}
        return ModelInfo(
            folder,
            to_spec(architecture),
            architecture.max_position_embeddings,
            tokenizer,
            frozenset(token for token in eos_tokens if token is not None),
            neutral | {name: generation[name] for name in neutral if generation.get(name) is not None},
        )
