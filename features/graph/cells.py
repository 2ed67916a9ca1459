"""What a graph needs to know of notebooks, in which a cell that declares something may be run again."""

import sys


def running_cell() -> int | None:
    """The number of the run of a notebook's cell that is in progress, or `None` outside a notebook."""
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    return None if shell is None else int(shell.execution_count)


class Declarations(dict[tuple[str, str], int | None]):
    """The run of a cell that declared each name of each kind."""

    def replaces(self, kind: str, name: str) -> bool:
        """Record a declaration, and say whether it takes the place of one from an earlier run of a cell."""
        earlier, self[kind, name] = self.get((kind, name)), running_cell()
        return earlier is not None and earlier != self[kind, name]
