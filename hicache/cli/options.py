"""What `hicache bench` and `hicache plan` share."""

from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, get_args

import typer

from hicache.config import CacheConfig
from hicache.errors import ConfigError

if TYPE_CHECKING:
    from rich.progress import Progress

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")]
TraceFile = Annotated[Path, typer.Argument(help="A Mooncake-format trace, or request bodies, one on each line.")]


def listed(text: str) -> list[str]:
    return list(dict.fromkeys(item.strip() for item in text.split(",")))


def choices(text: str, setting: str) -> list[Any]:
    """Values of one of `hicache serve`'s settings, with commas between them."""
    known: Collection[str] = get_args(CacheConfig.model_fields[setting].annotation)
    if unknown := [item for item in listed(text) if item not in known]:
        raise ConfigError(f"--{setting.replace('_', '-')} takes {', '.join(known)}; not {unknown[0]!r}")
    return listed(text)


def progress_bar() -> "Progress":
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    return Progress(*columns, console=console, transient=True, disable=not console.is_terminal, refresh_per_second=2)
