"""The output of commands. Results go to stdout and progress to stderr, and users' text is never read as markup."""

import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any


def print_json(record: Any) -> None:
    """Print a record as one line of JSON."""
    import msgspec

    sys.stdout.buffer.write(msgspec.json.encode(record) + b"\n")
    sys.stdout.buffer.flush()


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print rows under a header."""
    from rich.console import Console
    from rich.table import Column, Table

    table = Table(*(Column(printable(name), overflow="fold") for name in header), box=None, pad_edge=False)
    for row in rows:
        table.add_row(*("-" if cell is None else printable(str(cell)) for cell in row))
    Console(markup=False, emoji=False, highlight=False, width=None if sys.stdout.isatty() else 1000).print(table)


def printable(text: str) -> str:
    """The text with no control character, which a terminal would obey."""
    return text if text.isprintable() else repr(text)[1:-1]


@contextmanager
def progress() -> Iterator[Callable[[str, int, int | None], None]]:
    """Bars on a terminal. Elsewhere, a line for each stage and then one every ten seconds."""
    if not sys.stderr.isatty():
        due: dict[str, float] = {}

        def write_line(stage: str, done: int, total: int | None) -> None:
            if time.monotonic() >= due.get(stage, 0):
                count = f": {done:,}" + (f" of {total:,}" if total else "") if stage in due else ""
                due[stage] = time.monotonic() + 10
                print(stage + count, file=sys.stderr)

        yield write_line
        return

    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

    columns = ("{task.description}", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bars:
        tasks: dict[str, Any] = {}

        def move_bar(stage: str, done: int, total: int | None) -> None:
            if stage not in tasks:
                for task in tasks.values():
                    bars.update(task, visible=False)
                tasks[stage] = bars.add_task(stage, total=total)
            bars.update(tasks[stage], completed=done)

        yield move_bar


def warn_of_unknown_fields(names: Iterable[str]) -> None:
    """Tell the user which of their requests' fields were ignored, if any were."""
    listed = ", ".join(sorted(names))
    if listed:
        print(
            printable(f"warning: the algorithm does not declare these fields, so they were ignored: {listed}"),
            file=sys.stderr,
        )
