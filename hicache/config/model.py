"""Which model to serve, and on what."""

from typing import Literal

from pydantic import (
    PositiveInt,
)

from hicache.config.fields import Group, setting


class ModelConfig(Group):
    model: str = setting(..., "A Hugging Face id or a folder.", "model", "model_path")
    revision: str | None = setting(None, "The branch, tag or commit of a hub model.")
    tokenizer: str | None = setting(None, "A hub id or folder to take the tokenizer from.")
    chat_template: str | None = setting(None, "A Jinja file, or the template itself, to use instead of the model's.")
    served_model_name: str | None = setting(None, "The model's name in the API. Default: as given.")
    max_model_len: PositiveInt | None = setting(
        None, "The most tokens in a prompt and its reply. Default: the model's limit, or what the device pool holds."
    )
    load_format: Literal["auto", "safetensors", "dummy"] = setting(
        "auto", "dummy makes up the weights; the model may then also be Llama-3.1-8B or Qwen3-0.6B."
    )
    device: Literal["auto", "cpu", "cuda"] = setting("auto", "Where the model runs; auto prefers a GPU.")
    threads: PositiveInt | None = setting(None, "CPU threads. Default: the cores allowed to the process.")
