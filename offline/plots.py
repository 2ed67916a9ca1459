"""Plots as SVG, in which users' text stays text."""

import base64
import io
import textwrap
from collections.abc import Callable, Sequence
from typing import Any

import matplotlib.style
from matplotlib.figure import Figure

_STYLE = {
    "text.parse_math": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "rankstream",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.25,
    "legend.frameon": False,
    "font.size": 10,
}


def svg(draw: Callable[[Any], None], height: float = 3.2, width: float = 8.5) -> bytes:
    """The SVG of a plot. `draw` gets the axes."""
    with matplotlib.style.context(["default", _STYLE]):
        figure, file = Figure((width, height), layout="constrained"), io.BytesIO()
        draw(figure.subplots())
        figure.savefig(file, format="svg", metadata={"Date": None, "Creator": None})
    return file.getvalue()


def intervals(rows: Sequence[tuple[str, float, float, float, str]], axis: str, zero: bool = False) -> bytes:
    """The SVG of some estimates. A row is a label, the low end, the value, the high end and a colour."""

    def draw(axes: Any) -> None:
        for row, (_, low, value, high, colour) in enumerate(rows):
            axes.plot([low, high], [row, row], color=colour, linewidth=2.5)
            axes.plot(value, row, "o", color=colour)
        if zero:
            axes.axvline(0, color="black", linewidth=0.8)
        axes.set_yticks(range(len(rows)), labels)
        axes.set(xlabel=f"{axis}, with its 95% interval", ylim=(len(rows) - 0.4, -0.6))

    labels = [wrapped(label) for label, *_ in rows]
    return svg(draw, 1 + len(rows) * (0.2 + 0.17 * max(len(label.splitlines()) for label in labels)))


def wrapped(label: str) -> str:
    """A label in lines that leave room for the plot."""
    return "\n".join(textwrap.fill(line, 44, max_lines=4) for line in label.splitlines())


def data_url(plot: bytes) -> str:
    """An SVG as the `src` of an image, in which no script can run."""
    return "data:image/svg+xml;base64," + base64.b64encode(plot).decode()
