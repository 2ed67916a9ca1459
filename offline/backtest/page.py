"""A backtest's report as one HTML file that needs nothing else."""

from functools import partial
from typing import Any

from rankstream.offline.backtest.backtester import Report
from rankstream.offline.pages import render_page
from rankstream.offline.plots import data_url, svg

_COLOURS = {"better": "#1a7f37", "worse": "#cf222e"}


def render(report: Report) -> str:
    """The HTML of a report."""
    differences = [difference for difference in report.differences if difference.metric == report.metric]
    plots = {"windows": svg(partial(_by_window, report))}
    if differences:
        plots["differences"] = svg(partial(_differences, report), 1 + 0.4 * len(differences))
    if any(result.calibration for result in report.results):
        plots["calibration"] = svg(partial(_calibration, report), 4)
    images = {name: data_url(plot) for name, plot in plots.items()}
    return render_page("backtest/page.html", report=report, differences=differences, images=images)


def _short(name: str) -> str:
    return name if len(name) <= 32 else f"…{name[-31:]}"


def _differences(report: Report, axes: Any) -> None:
    differences = [difference for difference in report.differences if difference.metric == report.metric][::-1]
    for row, difference in enumerate(differences):
        colour = _COLOURS.get(difference.verdict, "#57606a")
        axes.plot([difference.low, difference.high], [row, row], color=colour, linewidth=2.5)
        axes.plot(difference.value, row, "o", color=colour)
    axes.axvline(0, color="black", linewidth=0.8)
    axes.set_yticks(
        range(len(differences)),
        [f"{_short(difference.candidate)} vs {_short(difference.against)}" for difference in differences],
    )
    axes.set(xlabel=f"difference in {report.metric}, with its 95% interval", ylim=(-0.6, len(differences) - 0.4))


def _by_window(report: Report, axes: Any) -> None:
    numbers = range(1, len(report.windows) + 1)
    for number, result in enumerate(report.results):
        if any(value is not None for value in result.by_window):
            style = "o-" if result.cost_us else "s--"
            axes.plot(numbers, result.by_window, style, color=f"C{number}", label=" " + _short(result.name))
    axes.locator_params(axis="x", integer=True, min_n_ticks=1)
    axes.set(xlabel="window", ylabel=report.metric)
    axes.legend(loc="center left", bbox_to_anchor=(1, 0.5))


def _calibration(report: Report, axes: Any) -> None:
    axes.axline((0, 0), slope=1, color="black", linewidth=0.8)
    for number, result in enumerate(report.results):
        # A bin of a few actions shows only noise.
        if bins := [point for point in result.calibration if point[2] >= 20]:
            scores, rewarded, _ = zip(*bins, strict=True)
            axes.plot(scores, rewarded, "o-", color=f"C{number}", label=" " + _short(result.name))
    axes.set(xlabel="predicted chance", ylabel="share rewarded")
    if axes.get_legend_handles_labels()[0]:
        axes.legend(loc="center left", bbox_to_anchor=(1, 0.5))
