"""The base of the results, which turn into tables and show themselves in a notebook."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow

from rankstream.features.errors import BadArgument, suggest
from rankstream.offline.pages import render_page

Rows = Sequence[Mapping[str, Any]]


class Result(ABC):
    """A result with one or more tables. Each method gives the first table, unless it is told another's name."""

    @abstractmethod
    def tables(self) -> Mapping[str, Rows]:
        """The rows of each table, by its name."""

    def to_arrow(self, table: str | None = None) -> Any:
        """One of the tables, as an Arrow table."""
        tables = self.tables()
        if table is not None and table not in tables:
            raise BadArgument("table", f"there is no {table!r}; {suggest(table, tables)}")
        rows = tables[table or next(iter(tables))]
        names = dict.fromkeys(name for row in rows for name in row)
        return pyarrow.table({name: [row.get(name) for row in rows] for name in names})

    def to_pandas(self, table: str | None = None) -> Any:
        """One of the tables, as a pandas DataFrame."""
        return self.to_arrow(table).to_pandas()

    def to_polars(self, table: str | None = None) -> Any:
        """One of the tables, as a Polars DataFrame."""
        import polars  # Whoever asks for its table has it.

        return polars.DataFrame(self.to_arrow(table))

    def plots(self) -> Mapping[str, str]:
        """The plots that a notebook shows, as data URLs by their descriptions."""
        return {}

    def _repr_html_(self) -> str:
        return render_page(
            "result.html", is_fragment=True, summary=repr(self), tables=self.tables(), plots=self.plots()
        )
