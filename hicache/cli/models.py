"""`hicache save-sharded-state`."""

from pathlib import Path
from typing import Annotated

import typer
from pydantic import ByteSize, TypeAdapter

from hicache.config import Config


def save_sharded_state(
    model: Annotated[str, typer.Argument(help="Anything that `hicache serve` takes.")],
    output: Annotated[Path, typer.Argument(help="A new folder.")],
    max_file_size: Annotated[int, typer.Option(parser=TypeAdapter(ByteSize).validate_python, metavar="SIZE")] = "5GB",  # type: ignore[assignment]
    load_format: str = "auto",
    revision: str | None = None,
) -> None:
    """Save a model's tensors and settings for --load-format sharded_state."""
    from hicache.engine.weights import save_sharded_state as save

    save(Config.from_options(model=model, load_format=load_format, revision=revision).model, output, max_file_size)
    typer.echo(f"Saved {output}")
