"""The maker of each kind of `DerivedTable`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from rankstream.features.graph.tables import DerivedTable, ItemVectors
from rankstream.offline.data.log import Log, Span
from rankstream.offline.materialize.item_vectors import write_item_vectors

MAKERS: dict[type[DerivedTable], Callable[[Any, Log, Span, Path], None]] = {ItemVectors: write_item_vectors}
"""Each writes a table's rows as Parquet, with the key first, from the log up to the span's end."""
