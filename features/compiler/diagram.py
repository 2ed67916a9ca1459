"""A drawing of a feature graph as SVG, with what is read on the left and the features on the right."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cache
from html import escape

from rankstream.features.compiler.outline import Entry

_CHARACTER, _ROW, _HEIGHT, _GAP, _MARGIN = 7.3, 28, 22, 90, 10
_FONT = 'font-family="monospace" font-size="12"'
_FILLS = {"source": "#eaeef2", "value": "#fff1c2", "feature": "#d3e8ff"}


def draw(entries: Sequence[Entry], notes: Mapping[str, str] | None = None) -> str:
    """The SVG of these entries.

    Each node is a group with its name in `data-name`, and its note on the right. What is switched off is pale.
    """
    named, notes = {entry.name: entry for entry in entries}, notes or {}

    @cache
    def depth(name: str) -> int:
        return 1 + max(map(depth, named[name].reads), default=0) if name in named else 0

    columns: dict[int, list[str]] = defaultdict(list)
    read = dict.fromkeys(name for entry in entries for name in entry.reads)
    last = max(map(depth, named), default=0)
    for name in {**read, **named}:
        columns[depth(name) if name in read else last].append(name)
    tallest = max(map(len, columns.values()), default=1)
    boxes: dict[str, tuple[int, int, int]] = {}
    left = _MARGIN
    for _, names in sorted(columns.items()):
        longest = max(len(f"{name}  {notes.get(name, '')}".strip()) for name in names)
        width, step = round(longest * _CHARACTER) + 16, tallest * _ROW / len(names)
        boxes |= {name: (left, _MARGIN + round((row + 0.5) * step), width) for row, name in enumerate(names)}
        left += width + _GAP

    parts = []
    for entry in entries:
        for source in entry.reads:
            (x, y, width), (end_x, end_y, _) = boxes[source], boxes[entry.name]
            curve = f"M{x + width},{y} C{x + width + 60},{y} {end_x - 60},{end_y} {end_x},{end_y}"
            parts.append(
                f'<path d="{curve}" fill="none" stroke="#8c959f" stroke-opacity=".55" '
                f'data-from="{escape(source)}" data-to="{escape(entry.name)}"/>'
            )
    for name, (x, y, width) in boxes.items():
        node = named.get(name)
        about = f"a {node.kind}: {node.type}, {node.scope}" if node else "read from the request or the package"
        kind, note = node.kind if node else "source", escape(notes.get(name, ""))
        opacity = 0.4 if node and not node.on else 1
        parts.append(
            f'<g data-name="{escape(name)}" class="{kind}" tabindex="0" opacity="{opacity}">'
            f"<title>{escape(name)} is {escape(about)}</title>"
            f'<rect x="{x}" y="{y - _HEIGHT // 2}" width="{width}" height="{_HEIGHT}" rx="4" '
            f'fill="{_FILLS[kind]}" stroke="#8c959f"/>'
            f'<text x="{x + 8}" y="{y + 4}" fill="#1f2328">{escape(name)}</text>'
            f'<text x="{x + width - 8}" y="{y + 4}" text-anchor="end" class="note" fill="#57606a">{note}</text></g>'
        )
    size = f'width="{left - _GAP + _MARGIN}" height="{tallest * _ROW + 2 * _MARGIN}"'
    return f'<svg xmlns="http://www.w3.org/2000/svg" {size} {_FONT}>{"".join(parts)}</svg>\n'
