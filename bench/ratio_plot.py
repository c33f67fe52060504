"""A bar for each ratio, as an SVG file that stands alone."""

import math
from html import escape

_WIDTH, _LEFT, _RIGHT, _TOP, _PITCH = 760, 320, 60, 44, 26


def ratio_plot(title: str, ratios: dict[str, float]) -> str:
    """The scale is logarithmic, and starts at 1."""
    decades, bottom = math.log10(max(*ratios.values(), 10)), _TOP + _PITCH * len(ratios)

    def x(ratio: float) -> float:
        return round(_LEFT + (_WIDTH - _LEFT - _RIGHT) * math.log10(max(ratio, 1)) / decades, 1)

    parts = [
        '<rect width="100%" height="100%" fill="white"/>',
        f'<text x="12" y="24" font-weight="bold">{escape(title)}</text>',
    ]
    for tick in (tick for tick in (1, 2, 5, 10, 20, 50, 100, 200) if math.log10(tick) <= decades):
        parts.append(f'<path d="M{x(tick)} {_TOP - 4}V{bottom}" stroke="#ddd"/>')
        parts.append(f'<text x="{x(tick)}" y="{bottom + 16}" text-anchor="middle" fill="#666">{tick}×</text>')
    for y, (name, ratio) in zip(range(_TOP, bottom, _PITCH), ratios.items(), strict=True):
        parts.append(f'<text x="{_LEFT - 10}" y="{y + 14}" text-anchor="end">{escape(name)}</text>')
        parts.append(f'<rect x="{_LEFT}" y="{y}" width="{x(ratio) - _LEFT:.1f}" height="18" fill="#2a7d5f"/>')
        parts.append(f'<text x="{x(ratio) + 6:.1f}" y="{y + 14}">{ratio:.{0 if ratio > 20 else 1}f}×</text>')
    frame = f'viewBox="0 0 {_WIDTH} {bottom + 28}" width="{_WIDTH}" font-family="sans-serif" font-size="13"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {frame}>', *parts, "</svg>\n"])
