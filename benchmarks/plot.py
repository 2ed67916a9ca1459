"""Latency against load."""

from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import ScalarFormatter

_LABELS = {"plain": "plain service", "unaudited": "rankstream, audits off", "audited": "rankstream, all audited"}


def save(curves: dict[str, list[dict[str, float]]], path: Path) -> None:
    figure = Figure(figsize=(7, 3.8), layout="constrained")
    axes = figure.subplots()
    for number, (name, points) in enumerate(curves.items()):
        rates = [point["rate"] for point in points]
        axes.loglog(rates, [point["p50"] for point in points], f"C{number}o-", label=_LABELS[name])
        axes.loglog(rates, [point["p99"] for point in points], f"C{number}.:")
    axes.set(xlabel="requests a second, to one ranking process", ylabel="latency in ms: p50 solid, p99 dotted")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(ScalarFormatter())
    axes.grid(alpha=0.3)
    axes.legend()
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path)
