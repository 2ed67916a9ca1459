"""Plots as SVG, in which users' text stays text."""

import base64
import io
from collections.abc import Callable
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


def data_url(plot: bytes) -> str:
    """An SVG as the `src` of an image, in which no script can run."""
    return "data:image/svg+xml;base64," + base64.b64encode(plot).decode()
