"""A streaming re-ranker. The built-in transformations are in `rankstream.features`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from msgspec import Struct

    from rankstream.api.backtester import backtest
    from rankstream.api.evaluator import evaluate
    from rankstream.api.explainer import explain
    from rankstream.api.importer import import_log
    from rankstream.api.packer import pack
    from rankstream.api.retrainer import retrain
    from rankstream.api.trainer import dataset, train
    from rankstream.api.tuner import tune
    from rankstream.features import Count, Embedding, FeatureGraph, Floats, Node, Sum
    from rankstream.features.errors import FeatureError, GraphError, RankstreamError, Unavailable
    from rankstream.models.errors import PackageError
    from rankstream.ranker import Ranker
    from rankstream.ranking.algorithms.algorithm import Algorithm
    from rankstream.ranking.algorithms.model import CatBoost, LightGBM, Model, XGBoost
    from rankstream.ranking.messages.errors import InvalidMessage
    from rankstream.ranking.messages.requests import Action, Outcome, Slot
    from rankstream.ranking.messages.responses import Audit, Response
    from rankstream.stream.client import AsyncClient, Client

# Each name is imported when it is first used, so that a client never loads CatBoost or Faust.
_HOMES = {
    "msgspec": ("Struct",),
    "rankstream.api.backtester": ("backtest",),
    "rankstream.api.evaluator": ("evaluate",),
    "rankstream.api.explainer": ("explain",),
    "rankstream.api.importer": ("import_log",),
    "rankstream.api.packer": ("pack",),
    "rankstream.api.retrainer": ("retrain",),
    "rankstream.api.trainer": ("dataset", "train"),
    "rankstream.api.tuner": ("tune",),
    "rankstream.features": ("Count", "Embedding", "FeatureGraph", "Floats", "Node", "Sum"),
    "rankstream.features.errors": ("FeatureError", "GraphError", "RankstreamError", "Unavailable"),
    "rankstream.ranking.algorithms.algorithm": ("Algorithm",),
    "rankstream.ranking.algorithms.model": ("CatBoost", "LightGBM", "Model", "XGBoost"),
    "rankstream.models.errors": ("PackageError",),
    "rankstream.ranking.messages.errors": ("InvalidMessage",),
    "rankstream.ranking.messages.requests": ("Action", "Outcome", "Slot"),
    "rankstream.ranking.messages.responses": ("Audit", "Response"),
    "rankstream.ranker": ("Ranker",),
    "rankstream.stream.client": ("AsyncClient", "Client"),
}

__all__ = [
    "Action",
    "Algorithm",
    "AsyncClient",
    "Audit",
    "CatBoost",
    "Client",
    "Count",
    "Embedding",
    "FeatureError",
    "FeatureGraph",
    "Floats",
    "GraphError",
    "InvalidMessage",
    "LightGBM",
    "Model",
    "Node",
    "Outcome",
    "PackageError",
    "Ranker",
    "RankstreamError",
    "Response",
    "Slot",
    "Struct",
    "Sum",
    "Unavailable",
    "XGBoost",
    "backtest",
    "dataset",
    "evaluate",
    "explain",
    "import_log",
    "pack",
    "retrain",
    "train",
    "tune",
]


def __dir__() -> list[str]:
    return __all__


if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        for module, names in _HOMES.items():
            if name in names:
                return getattr(import_module(module), name)
        raise AttributeError(f"module 'rankstream' has no attribute {name!r}")
