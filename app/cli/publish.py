"""Commands that change or show what the workers serve."""

import sys
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, BadParameter, Option

from rankstream.cli.flags import with_flags
from rankstream.cli.options import Algo, Json, PackageFile, Wait, with_settings
from rankstream.cli.output import print_json, print_table, printable
from rankstream.options.training import PackOptions

if TYPE_CHECKING:
    from rankstream.models.packages.package import Package
    from rankstream.ranking.messages.states import DesiredState, Experiment
    from rankstream.stream.deployment.heartbeats import Heartbeat, Serving
    from rankstream.stream.deployment.publisher import Change
    from rankstream.stream.settings import Settings
    from rankstream.stream.tools.status import Status

Name = Annotated[str, Argument(metavar="NAME", help="The algorithm's name.")]
Version = Annotated[str | None, Option(help="The algorithm's version. It is needed only where several are in use.")]


@with_settings()
def publish(
    settings: "Settings",
    package: PackageFile,
    force: Annotated[
        bool,
        Option("--force", help="Publish even if the package would bring back a model that `retrain` has replaced."),
    ] = False,
    timeout: Wait = 300,
    json: Json = False,
) -> None:
    """Make the workers serve a package. If one refuses it, they all stay on the old one.

    Example: rankstream publish shop.zip
    """
    from rankstream.models.packages.package import Package
    from rankstream.stream.deployment.heartbeats import read_heartbeats
    from rankstream.stream.deployment.publisher import Publisher
    from rankstream.stream.stores.stores import Stores
    from rankstream.stream.telemetry.live import warnings_of

    opened = Package(package)
    change = Publisher(settings, timeout).publish(opened, force=force)
    print_change(change, json)
    workers = [worker for worker in read_heartbeats(Stores(settings).serving) if worker.worker in change.workers]
    for warning in warnings_of([view for worker in workers for view in worker.live]):
        print(printable(f"warning: {warning}"), file=sys.stderr)


@with_settings()
@with_flags(PackOptions, "tables", "blobs", "label", "force")
def refresh(
    settings: "Settings",
    arguments: dict[str, Any],
    algo: Algo,
    timeout: Wait = 300,
    json: Json = False,
) -> None:
    """Replace tables or blobs in the package that is published, and publish the result. It suits cron.

    Example: rankstream refresh algorithm.py --table catalogue=today.parquet
    """
    from rankstream.api.packer import pack
    from rankstream.features.errors import RankstreamError
    from rankstream.ranking.algorithms.loader import load_algorithm
    from rankstream.stream.deployment.publisher import Publisher

    if not arguments.keys() & {"tables", "blobs"}:
        raise BadParameter("give at least one", param_hint="--table or --blob")
    algorithm, publisher = load_algorithm(algo), Publisher(settings, timeout)
    publisher.check_served(algorithm.name, algorithm.version)
    with tempfile.TemporaryDirectory() as folder:

        def build(state: "DesiredState") -> "Package":
            serving = publisher.package_of(state)
            if serving is None:
                raise RankstreamError(f"nothing is published for {algorithm}; `rankstream publish` a package first")
            return pack(algorithm, serving, Path(folder, "new.zip"), **arguments)

        print_change(publisher.publish_over(algorithm.name, algorithm.version, build), json)


@with_settings()
def rollback(
    settings: "Settings",
    name: Name,
    version: Version = None,
    timeout: Wait = 300,
    json: Json = False,
) -> None:
    """Go back to the latest earlier package that the workers accept, or to the version that served before.

    Example: rankstream rollback shop
    """
    from rankstream.stream.deployment.publisher import Publisher

    print_change(Publisher(settings, timeout).rollback(name, version), json)


@with_settings()
def retire(
    settings: "Settings",
    name: Name,
    version: Annotated[str, Option(help="A version that no worker runs any more.")],
    json: Json = False,
) -> None:
    """Free the Redis memory of an algorithm version. Its packages stay in the package store.

    Example: rankstream retire shop --version 1
    """
    from rankstream.stream.deployment.publisher import Publisher

    print_change(Publisher(settings).retire(name, version), json)


@with_settings()
def status(
    settings: "Settings",
    json: Json = False,
) -> None:
    """Show what is published, and what each live worker serves.

    Example: rankstream status --json
    """
    from rankstream.features.errors import Unavailable
    from rankstream.stream.tools.status import read_status

    found = read_status(settings)
    if json:
        print_json(found)
    else:
        _print_status(found)
    if found.trouble:
        raise Unavailable(found.trouble)


def _print_status(found: "Status") -> None:
    from rankstream.stream.telemetry.live import worst_reports

    if found.published:
        rows = ((p.algorithm, p.version, p.parameters, p.label, " ".join(p.previous) or None) for p in found.published)
        print_table(("algorithm", "version", "package", "label", "previous"), rows)
    else:
        print("No published package is known." if found.warnings else "Nothing is published.")
    print()
    serving = [(worker, entry) for worker in found.workers for entry in worker.serving]
    if serving:
        print_table(
            ("worker", "algorithm", "version", "package", "partitions", "lag", "state"),
            (
                (w.worker, e.algorithm, e.version, e.parameters, len(w.partitions), w.lag, _state_of(w, e))
                for w, e in serving
            ),
        )
    else:
        print("The workers are unknown." if found.trouble else "No worker is running.")
    for group, lag in found.lag.items():
        print(f"Requests waiting for {printable(group)}: {lag:,}")
    views = worst_reports(view for worker in found.workers for view in worker.live)
    if views:
        print()
        states = (
            (view.name, view.kind, view.table and view.table.rows, view.lag, f"{view.staleness_s:.1f}", view.state)
            for view in views
        )
        print_table(("live data", "kind", "rows", "lag", "staleness in s", "state"), states)
    for published in found.published:
        if published.experiment:
            print(f"\n{printable(published.algorithm)} runs {_described(published.experiment)}")
        if published.trouble:
            print(f"\nPackage {published.parameters} is {printable(published.trouble)}.")
    for warning in found.warnings:
        print(f"\nwarning: {printable(warning)}")
    for worker, entry in serving:
        if entry.refusal:
            print(f"\n{printable(f'{worker.worker} last refused {entry.refusal.parameters}: {entry.refusal.reason}')}")


def _state_of(worker: "Heartbeat", entry: "Serving") -> str:
    return worker.trouble or worker.role_of(entry)


def print_change(change: "Change", json: bool) -> None:
    """Print what the workers serve after a change."""
    import msgspec

    state, count = change.state, len(change.workers)
    name = printable(f"{state.algorithm} version {state.version}")
    if json:
        print_json({**msgspec.structs.asdict(state), "workers": change.workers})
    elif state.parameters is None:
        print(f"{name} is retired")
    elif change.is_standby:
        print(f"package {state.parameters} of {name} is published and verified; the workers serve another version")
        print("To switch, start an experiment with this package, and stop it with --keep.")
    elif count:
        print(f"{name} now serves package {state.parameters}, on {count} worker{'s' * (count > 1)}")
    else:
        print(f"package {state.parameters} is published; no worker runs {name} yet")
    if state.running and not json:
        print(_described(state.running))


def _described(experiment: "Experiment") -> str:
    parts = (
        f"{variant.name} ({variant.parameters}) {'shadows' if variant.shadow else 'has'} {variant.percent:g}%"
        for variant in experiment.variants
    )
    return printable(f"experiment {experiment.name}, by {experiment.by}: {', '.join(parts)}")
