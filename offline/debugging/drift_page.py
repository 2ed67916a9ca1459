"""A drift report as one HTML file, with a plot of each feature that has moved."""

from functools import partial
from typing import Any

import numpy as np

from rankstream.offline.debugging.drift import DriftReport, FeatureDrift
from rankstream.offline.pages import render_page
from rankstream.offline.plots import data_url, svg

_FEWEST_PLOTS, _MOST_PLOTS = 6, 30


def render(report: DriftReport) -> str:
    """The HTML of a report."""
    plotted = report.features[: min(_MOST_PLOTS, max(_FEWEST_PLOTS, len(report.drifted)))]
    plots = [(feature, data_url(svg(partial(_bars, feature), 2.8))) for feature in plotted]
    return render_page("debugging/drift.html", report=report, plots=plots)


def _bars(feature: FeatureDrift, axes: Any) -> None:
    places = np.arange(len(feature.bins))
    axes.bar(places - 0.2, feature.shares_in_training, 0.4, color="#8c959f", label="in training")
    axes.bar(places + 0.2, feature.shares, 0.4, color="#0969da", label="served")
    axes.set_xticks(places, [name[:20] for name in feature.bins], rotation=35, ha="right")
    axes.set(ylabel="share of the values")
    axes.legend(loc="center left", bbox_to_anchor=(1, 0.5))
