"""What the process behind `forks` loads, once."""

import gc
import importlib

from rankstream.features.kernels import load_kernels

for module in (
    "catboost",
    "rankstream.api.backtester",
    "rankstream.api.explainer",
    "rankstream.api.importer",
    "rankstream.cli",
    "rankstream.offline.learning.collector",
    "rankstream.stream.client",
    "rankstream.stream.deployment.publisher",
    "rankstream.stream.pool.executor",
    "rankstream.stream.tools.status",
    "rankstream.stream.worker",
):
    importlib.import_module(module)
load_kernels()
gc.freeze()
