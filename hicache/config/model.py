"""Which model to serve, and on what."""

from typing import Annotated, Literal

from pydantic import Field, PositiveInt

from hicache.config.fields import Group, setting

LoadFormat = Literal[
    "auto", "safetensors", "gguf", "pt", "tensorizer", "runai_streamer", "sharded_state", "remote_instance", "dummy"
]


class ModelConfig(Group):
    model: str = setting(
        ...,
        "A Hugging Face id, a folder, a .gguf file, repo:QUANT, an s3:// URL or the URL of another hicache.",
        "model",
        "model_path",
    )
    revision: str | None = setting(None, "The branch, tag or commit of a hub model.")
    tokenizer: str | None = setting(None, "A hub id or folder to take the tokenizer from.")
    chat_template: str | None = setting(None, "A Jinja file, or the template itself, to use instead of the model's.")
    served_model_name: str | None = setting(None, "The model's name in the API. Default: as given.")
    max_model_len: PositiveInt | None = setting(
        None, "The most tokens in a prompt and its reply. Default: the model's limit, or what the device pool holds."
    )
    load_format: LoadFormat = setting(
        "auto", "dummy makes up the weights; the model may then also be a built-in shape, such as Qwen3-0.6B."
    )
    safetensors_load_strategy: Literal["lazy", "eager", "prefetch"] | None = setting(
        None, "Default: prefetch if the weights lie on NFS and fit in RAM, otherwise lazy."
    )
    source_key: Annotated[str, Field(pattern="^[!-~]+$")] | None = setting(
        None, "The admin key of the hicache that the model is loaded from."
    )
    device: Literal["auto", "cpu", "cuda"] = setting("auto", "Where the model runs; auto prefers a GPU.")
    threads: PositiveInt | None = setting(None, "CPU threads. Default: the cores allowed to the process.")
    tensor_parallel_size: PositiveInt = setting(
        1, "How many GPUs, or CPU processes, share the model.", "tensor_parallel_size", "tp_size"
    )
