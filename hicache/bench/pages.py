"""Results as a table in the terminal, and as an HTML page with plots that loads nothing."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from html import escape
from importlib import resources
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from hicache.errors import ConfigError

Points = Sequence[tuple[float, float]]

_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 560, 300, 64, 24, 12, 48
_BAR_LEFT, _BAR_PITCH = 210, 34
_TIER_STYLES = {"device": "green", "host": "blue", "storage": "magenta"}


@dataclass
class Page:
    title: str
    rows: list[dict[str, str]]  # the first column names each
    notes: list[str]
    plots: list[str] = field(default_factory=list)

    def print(self) -> None:
        table, console = (
            Table(box=box.SIMPLE_HEAD, show_edge=False, padding=(0, 0, 0, 1), pad_edge=False),
            Console(highlight=False),
        )
        for place, name in enumerate(self.rows[0]):
            table.add_column(Text(name), justify="right" if place else "left", overflow="fold", no_wrap=not place)
        for row in self.rows:
            table.add_row(*map(Text, row.values()))
        if not console.is_terminal:
            console.width = 400
        console.print(Text(self.title, "bold"), "", table, "", *map(Text, self.notes), sep="\n")

    def html(self) -> str:
        style = (resources.files(__package__) / "page.css").read_text()
        head = "".join(f"<th>{escape(name)}" for name in self.rows[0])
        rows = "".join("<tr>" + "".join(f"<td>{escape(cell)}" for cell in row.values()) for row in self.rows)
        return (
            '<!doctype html><html lang="en"><meta charset="utf-8">'
            '<meta name="viewport" content="width=device-width, initial-scale=1">'
            f"<title>{escape(self.title)}</title><style>{style}</style>"
            f"<h1>{escape(self.title)}</h1>{''.join(f'<p>{escape(note)}</p>' for note in self.notes)}"
            f'<div class="card"><table><tr>{head}{rows}</table></div><main>{"".join(self.plots)}</main></html>\n'
        )


def save(folder: Path, files: dict[str, str]) -> None:
    """With no files, it only finds out early whether the folder can be made."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, content in files.items():
            (folder / name).write_text(content, "utf-8", errors="replace")
    except OSError as error:
        raise ConfigError(f"cannot write to {folder}: {error.strerror}") from error


def percent(share: float | None) -> str:
    return "–" if share is None else f"{share:.1%}"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return "–"
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1e3:.{int(seconds < 0.1)}f} ms"


def print_bars(bars: dict[str, dict[str, float]], width: int = 40) -> None:
    """Shares from 0 to 1, in parts."""
    console, label_width = Console(highlight=False), max(map(len, bars))
    for label, parts in bars.items():
        line = Text(f"{label:>{label_width}} ")
        for name, share in parts.items():
            line.append("█" * round(share * width), _TIER_STYLES.get(name, "cyan"))
        line.append("·" * (label_width + 1 + width - len(line)), "dim")
        console.print(line, percent(sum(parts.values())), soft_wrap=True)


def line_plot(
    title: str, series: dict[str, Points], x_title: str, y_text: Callable[[float], str], x_ticks: dict[float, str]
) -> str:
    """The ticks set the range of x."""
    x_low, x_high = min(x_ticks), max(x_ticks)
    y_ticks = _ticks(max((y for points in series.values() for _, y in points), default=0))
    bottom = _HEIGHT - _BOTTOM

    def x_at(x: float) -> float:
        return round(_LEFT + (x - x_low) / ((x_high - x_low) or 1) * (_WIDTH - _LEFT - _RIGHT), 1)

    def y_at(y: float) -> float:
        return round(bottom - y / y_ticks[-1] * (bottom - _TOP), 1)

    marks = [_text((_LEFT + _WIDTH) / 2, _HEIGHT - 6, x_title, "middle")]
    marks += [_text(x_at(x), bottom + 18, label, "middle") for x, label in x_ticks.items()]
    for y in y_ticks:
        marks += [
            f'<path class="grid" d="M{_LEFT} {y_at(y)}H{_WIDTH - _RIGHT}"/>',
            _text(_LEFT - 8, y_at(y) + 4, y_text(y)),
        ]
    for place, points in enumerate(series.values()):
        corners = " ".join(f"{x_at(x)},{y_at(y)}" for x, y in points)
        marks.append(f'<polyline class="c{place % 7}" points="{corners}"/>')
        if len(points) < 20:
            marks += [f'<circle class="c{place % 7}" cx="{x_at(x)}" cy="{y_at(y)}" r="3.5"/>' for x, y in points]
    return _figure(title, marks, _HEIGHT, list(series))


def bar_plot(title: str, bars: dict[str, dict[str, float]], text: Callable[[float], str]) -> str:
    """Each bar is in parts."""
    names = list(dict.fromkeys(name for parts in bars.values() for name in parts))
    scale = (_WIDTH - _BAR_LEFT - 64) / (max(sum(parts.values()) for parts in bars.values()) or 1)
    marks = []
    for row, (label, parts) in enumerate(bars.items()):
        x, y = float(_BAR_LEFT), row * _BAR_PITCH + 6
        for name, value in parts.items():
            marks.append(
                f'<rect class="c{names.index(name)}" x="{x:.1f}" y="{y}" width="{value * scale:.1f}" height="22"/>'
            )
            x += value * scale
        marks += [_text(_BAR_LEFT - 8, y + 15, label), _text(x + 6, y + 15, text(sum(parts.values())), "start")]
    return _figure(title, marks, len(bars) * _BAR_PITCH, names if len(names) > 1 else [])


def _ticks(highest: float) -> list[float]:
    """Round numbers from zero to past the highest."""
    highest = highest or 1
    unit = 10 ** math.floor(math.log10(highest / 5))
    step = next(unit * factor for factor in (1, 2, 5, 10) if 5 * unit * factor >= highest)
    return [step * count for count in range(math.ceil(highest / step) + 1)]


def _text(x: float, y: float, text: str, anchor: str = "end") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(text)}</text>'


def _figure(title: str, marks: list[str], height: int, names: list[str]) -> str:
    legend = "".join(f'<li><i class="c{place % 7}"></i>{escape(name)}' for place, name in enumerate(names))
    return (
        f'<figure class="card"><figcaption>{escape(title)}</figcaption>'
        f'<svg role="img" aria-label="{escape(title)}" viewBox="0 0 {_WIDTH} {height}">{"".join(marks)}</svg>'
        f"<ul>{legend}</ul></figure>"
    )
