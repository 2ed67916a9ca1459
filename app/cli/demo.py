"""Commands for trying rankstream with no data of your own."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from rankstream.cli.options import Json
from rankstream.cli.output import print_json, print_table


def demo(
    keep: Annotated[bool, Option("--keep", help="Leave it running for your own client, until Ctrl-C.")] = False,
    learn: Annotated[bool, Option("--learn", help="Start with no model, and learn from simulated clicks.")] = False,
) -> None:
    """Train, serve, send and reload on a simulated shop, with nothing else installed.

    Example: rankstream demo --keep
    """
    from rankstream.demo.tour import run_learning, run_tour

    if learn:
        run_learning(keep)
    else:
        run_tour(keep, print_table)


def simulate(
    folder: Annotated[Path, Argument(metavar="DIR", help="The data directory to write.")],
    examples: Annotated[int, Option(min=1)] = 2_000,
    items: Annotated[int, Option(min=200, help="The size of the catalogue.")] = 5_000,
    seed: Annotated[int, Option(min=0)] = 0,
    json: Json = False,
) -> None:
    """Write a simulated shop's log and catalogue, and requests.jsonl, for examples/shop/algorithm.py.

    Example: rankstream simulate data/shop
    """
    from rankstream.demo.simulator import Shop

    Shop(items, seed).write(folder, examples)
    if json:
        print_json({"examples": examples, "items": items})
    else:
        print(f"wrote {folder}: {examples:,} examples, {items:,} items")
