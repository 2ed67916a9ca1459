"""Data, requests and variants for the toy algorithm."""

import json
import random
from pathlib import Path

from rankstream import pack
from rankstream.models.packages.package import Package
from rankstream.ranking.algorithms.loader import load_algorithm
from tests.support.servers import wait_until

SOURCE = Path(__file__).with_name("toy_algorithm.py")
ITEMS = 60
START_MS = 1_700_000_000_000


def price(item):
    return 10 + item * 37 % 100


def request(number, actions=8, **shared):
    generator = random.Random(str(number))
    return {
        "id": number,
        "shared": {
            "region": generator.choice(["north", "south"]),
            "clicked": [f"i{generator.randrange(ITEMS)}" for _ in range(generator.randrange(5))],
            "email": "someone@example.com",
        }
        | shared,
        "actions": [
            {"id": f"i{item}", "relevance": generator.random()}
            for item in generator.sample(range(max(ITEMS + 5, actions)), actions)
        ],
    }


def example(number):
    logged = request(number) | {"timestamp": START_MS + 1000 * number}
    liked = [a["id"] for a in logged["actions"] if a["relevance"] * 110 > price(int(a["id"][1:]))]
    return logged | {"outcomes": [{"action": action, "event": "click"} for action in liked]}


def write_items(path, markup=0):
    rows = (f"i{item},b{item % 5},{price(item) + markup}\n" for item in range(ITEMS))
    path.write_text("id,brand,price\n" + "".join(rows))
    return path


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def write_data(folder, examples=None):
    (folder / "tables").mkdir(parents=True, exist_ok=True)
    write_items(folder / "tables/items.csv")
    write_lines(folder / "examples.jsonl", map(example, range(200)) if examples is None else examples)
    return folder


def variant(folder, *replacements, name="variant", source=SOURCE):
    """The toy's source file, with each (old, new) replaced."""
    source = source.read_text()
    for old, new in replacements:
        assert old in source
        source = source.replace(old, new)
    path = folder / f"{name}.py"
    path.write_text(source)
    return path


def repriced(package, folder, markup, source=SOURCE):
    """A table-only refresh, in which every known item scores differently."""
    tables = {"items": write_items(folder / f"items-{markup}.csv", markup)}
    output = folder / f"repriced-{markup}.zip"
    pack(load_algorithm(source), Package(package), output, tables=tables)
    return output


class Gate:
    """Holds a request in its feature code, until it is opened."""

    def __init__(self, path):
        self._path, self._reached = path, Path(f"{path}.reached")

    def request(self, number):
        self._reached.unlink(missing_ok=True)
        self._path.touch()
        return request(number, trouble=str(self._path))

    def wait(self):
        wait_until(self._reached.exists)

    def open(self):
        self._path.unlink()
