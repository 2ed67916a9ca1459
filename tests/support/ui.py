"""`rankstream ui` in a process of its own, and what a browser sees of it."""

import re

from tests.support.cluster import COMMAND
from tests.support.servers import Server


class UiServer(Server):
    def __init__(self, folder, *arguments, environment=None, command=("ui", "--port", "0")):
        super().__init__(folder / "ui", [*COMMAND, *command, *map(str, arguments)], environment)

    def answers(self):
        found = re.search(r"http://127\.0\.0\.1:\d+", self.log.read_text())
        self.url = found and found[0]
        return self.url

    def __exit__(self, *exception):
        super().__exit__(*exception)
        assert "Traceback" not in self.log.read_text(), self.log.read_text()


def rows(table):
    """Each row's texts, by the heading of their column."""
    return table.evaluate(
        """table => {
            const names = [...table.tHead.rows[0].cells].flatMap(th => Array(th.colSpan).fill(th.textContent.trim()));
            return [...table.querySelectorAll("tbody tr")].map(row => Object.fromEntries([...row.cells].map(
                (cell, place) => [names[place], cell.textContent.replace(/\\s+/g, " ").trim()])));
        }"""
    )


def ranked_ids(table):
    return [row["action"].split()[-1] for row in rows(table) if row["rank"] != "out"]
