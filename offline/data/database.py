"""A scratch DuckDB database, which types, joins and sorts logs that are larger than memory."""

import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from itertools import chain, count, groupby, islice
from operator import itemgetter
from pathlib import Path
from typing import Any

import duckdb
import pyarrow

from rankstream.offline.data.files import DataError

# A second thread costs a third more CPU, saves little time, and may store a query's rows in another order.
_SETTINGS: dict[str, Any] = {"memory_limit": "768MiB", "threads": 1, "python_enable_replacements": False}
_SETTINGS |= {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
_ROWS_A_CHUNK, _BYTES_AN_INSERT = 256, 2**24


def literal(text: str) -> str:
    """Any text as an SQL string."""
    return "'" + text.replace("'", "''").replace("\0", "' || chr(0) || '") + "'"


class Database:
    """A scratch DuckDB database.

    We name its tables and columns, so a user's text enters SQL only bound or as a `literal`.
    """

    def __init__(self, connection: Any) -> None:
        self.connection, self.names = connection, (f"t{number}" for number in count())
        self.sources: list[Path] = []
        """The users' files and folders that its queries read, for messages."""

    def first(self, query: str, *values: Any) -> Any:
        """The first row, or None."""
        return next(iter(self.connection.execute(query, values).fetchall()), None)

    def rows(self, query: str, *values: Any) -> Iterator[Any]:
        """The rows of a query, on a cursor of its own, so that other queries can run meanwhile."""
        with closing(self.connection.cursor()) as cursor:
            cursor.execute(query, values)
            while batch := cursor.fetchmany(_ROWS_A_CHUNK):
                yield from batch

    def texts(self, query: str, separator: str) -> Iterator[str]:
        """The query's one column as a single text, split at the separator. It is far quicker than `rows`."""
        with closing(self.connection.cursor()) as cursor:
            rest = ""
            for batch in cursor.sql(query).to_arrow_reader(16 * _ROWS_A_CHUNK):
                *whole, rest = (rest + "".join(batch[0].to_numpy(zero_copy_only=False))).split(separator)
                yield from filter(None, whole)
            yield from filter(None, [rest])

    def table(self, query: str, *values: Any) -> str:
        """Stores the query's result, and returns the table's name."""
        self.connection.execute(f"CREATE TABLE {(name := next(self.names))} AS {query}", values)
        return name

    def batches(self, query: str, rows: int) -> Iterator[Any]:
        """The result of a query as Arrow batches of so many rows."""
        try:
            yield from self.connection.sql(query).to_arrow_reader(rows)
        except OSError as error:
            raise self.unreadable(error) from None

    def unreadable(self, error: Exception) -> DataError:
        """The error for a query that has failed on the data, or on the lack of room for it."""
        sources = ", ".join(map(str, dict.fromkeys(self.sources))) or "the data"
        return DataError(f"cannot read {sources}, or sort it in TMPDIR: {str(error).splitlines()[0]}")

    def load(self, rows: Iterable[Sequence[Any]], select: str = "*", **types: str) -> str:
        """Stores what `select` makes of rows of Python values. A type is pyarrow's name for it, or `strings`."""
        kinds = {name: pyarrow.list_(pyarrow.string()) if kind == "strings" else kind for name, kind in types.items()}
        schema, rows = pyarrow.schema(kinds), iter(rows)
        self.connection.register("batch", schema.empty_table())
        name = self.table(f"SELECT {select} FROM batch")
        # Few rows are Python objects at a time, which spares the garbage collector most of its work.
        chunks = iter(lambda: list(zip(*islice(rows, _ROWS_A_CHUNK), strict=True)), [])
        batches, size = [], 0
        for columns in chain(chunks, [[]]):
            if columns:
                batches.append(pyarrow.record_batch(list(map(pyarrow.array, columns, schema.types)), schema=schema))
                size += batches[-1].get_total_buffer_size()
            if size > _BYTES_AN_INSERT or not columns:
                self.connection.register("batch", pyarrow.Table.from_batches(batches, schema).combine_chunks())
                self.connection.execute(f"INSERT INTO {name} SELECT {select} FROM batch")
                batches, size = [], 0
        return name

    def groups(self, rows: Iterable[tuple[str, bytes]]) -> Iterator[tuple[str, list[bytes]]]:
        """Each key with its values, both in the order of their first appearance. All rows are read at once."""
        name = self.load(rows, key="string", value="large_binary")
        ordered = self.rows(f"SELECT key, value FROM {name} ORDER BY min(rowid) OVER (PARTITION BY key), rowid")
        return ((key, [value for _, value in group]) for key, group in groupby(ordered, itemgetter(0)))


@contextmanager
def scratch_database() -> Iterator[Database]:
    """What does not fit its memory goes to the temporary folder. It downloads nothing."""
    with tempfile.TemporaryDirectory(prefix="rankstream-") as folder:
        database = Database(duckdb.connect(config=_SETTINGS | {"temp_directory": folder}))
        try:
            with closing(database.connection) as connection:
                connection.execute("SET GLOBAL TimeZone = 'UTC'")
                with suppress(duckdb.InvalidInputException):  # In Jupyter without ipywidgets it is off, and locked.
                    connection.execute("SET enable_progress_bar = false")
                yield database
        except (duckdb.BinderException, duckdb.CatalogException, duckdb.ParserException):
            raise  # These are faults of our own SQL.
        except duckdb.Error as error:
            raise database.unreadable(error) from None
