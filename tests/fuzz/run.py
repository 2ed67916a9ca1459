"""Runs one target under atheris. A failing input is saved in build/fuzz."""

import argparse
import gc
import inspect
import sys
from pathlib import Path

import atheris

from rankstream import train
from rankstream.features.kernels import load_kernels
from tests.fuzz.targets import Targets
from tests.support import toy


def instrument():
    """Numba cannot compile instrumented code, so this comes after the imports and the kernels."""
    load_kernels()
    for function in filter(inspect.isfunction, gc.get_objects()):
        if str(function.__module__).partition(".")[0] in ("rankstream", "zipfile") and "<" not in function.__qualname__:
            atheris.instrument_func(function)


def main():
    parser = argparse.ArgumentParser("scripts/fuzz", description=__doc__)
    parser.add_argument("target", choices=["request", "event", "package"])
    parser.add_argument("seconds", type=int, nargs="?", default=60)
    arguments = parser.parse_args()
    folder = Path("build/fuzz", arguments.target).absolute()
    (corpus := folder / "corpus").mkdir(parents=True, exist_ok=True)
    if not (package := folder / "toy.zip").exists():
        train(toy.SOURCE, toy.write_data(folder), package)
    targets = Targets(package)
    for number, seed in enumerate(targets.seeds(arguments.target)):
        (corpus / f"seed-{number}").write_bytes(seed)
    instrument()
    limits = [f"-max_total_time={arguments.seconds}", "-timeout=10", "-rss_limit_mb=2048"]
    atheris.Setup(
        [sys.argv[0], str(corpus), f"-artifact_prefix={folder}/", *limits], getattr(targets, arguments.target)
    )
    atheris.Fuzz()


if __name__ == "__main__":
    main()
