"""A backtest's report as one HTML file that needs nothing else."""

from functools import partial
from typing import Any

from rankstream.offline.backtest.backtester import Report
from rankstream.offline.pages import render_page
from rankstream.offline.plots import data_url, intervals, svg, wrapped

_COLOURS = {"better": "#1a7f37", "worse": "#cf222e"}


def render(report: Report, is_fragment: bool = False) -> str:
    """The HTML of a report."""
    differences = [difference for difference in report.differences if difference.metric == report.metric]
    plots = {"windows": svg(partial(_by_window, report), max(3.2, 0.55 * len(report.results)))}
    rows = [
        (f"{d.candidate}\nagainst {d.against}", d.low, d.value, d.high, _COLOURS.get(d.verdict, "#57606a"))
        for d in differences
    ]
    if rows:
        plots["differences"] = intervals(rows, f"difference in {report.metric}", zero=True)
    if any(result.calibration for result in report.results):
        plots["calibration"] = svg(partial(_calibration, report), 4)
    images = {name: data_url(plot) for name, plot in plots.items()}
    return render_page("backtest/page.html", is_fragment, report=report, differences=differences, images=images)


def _by_window(report: Report, axes: Any) -> None:
    numbers = range(1, len(report.windows) + 1)
    for number, result in enumerate(report.results):
        if any(value is not None for value in result.by_window):
            style = "o-" if result.cost_us else "s--"
            axes.plot(numbers, result.by_window, style, color=f"C{number}", label=" " + wrapped(result.name))
    axes.locator_params(axis="x", integer=True, min_n_ticks=1)
    axes.set(xlabel="window", ylabel=report.metric)
    axes.legend(loc="center left", bbox_to_anchor=(1, 0.5))


def _calibration(report: Report, axes: Any) -> None:
    axes.axline((0, 0), slope=1, color="black", linewidth=0.8)
    for number, result in enumerate(report.results):
        # A bin of a few actions shows only noise.
        bins = [point for point in result.calibration if point[2] >= 20]
        if bins:
            scores, rewarded, _ = zip(*bins, strict=True)
            axes.plot(scores, rewarded, "o-", color=f"C{number}", label=" " + wrapped(result.name))
    axes.set(xlabel="predicted chance", ylabel="share rewarded")
    if axes.get_legend_handles_labels()[0]:
        axes.legend(loc="center left", bbox_to_anchor=(1, 0.5))
