"""What a graph needs to know of notebooks, in which a cell that declares something may be run again."""

import sys
from typing import NamedTuple


class Run(NamedTuple):
    """One run of a notebook's cell."""

    number: int
    cell: str | None
    """The cell's id, if the editor sends it, as JupyterLab and VS Code do."""


def running_cell() -> Run | None:
    """The run that is in progress, or `None` outside a notebook."""
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    if shell is None:
        return None
    return Run(int(shell.execution_count), getattr(shell, "parent_header", {}).get("metadata", {}).get("cellId"))


class Declarations(dict[tuple[str, str], Run | None]):
    """The run of a cell that declared each name of each kind."""

    def replaces(self, kind: str, name: str) -> bool:
        """Record a declaration, and say whether it takes the place of one from an earlier run of a cell."""
        earlier, self[kind, name] = self.get((kind, name)), running_cell()
        return earlier is not None and earlier != self[kind, name]

    def forget_earlier_run(self, kind: str) -> set[str]:
        """Forget the names that an earlier run of the present cell declared, and return them."""
        now = running_cell()
        if not (now and now.cell):
            return set()
        names = {name for (of, name), run in self.items() if of == kind and run and run.cell == now.cell and run != now}
        for name in names:
            del self[kind, name]
        return names
