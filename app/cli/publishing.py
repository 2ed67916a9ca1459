"""Commands that change or show what the workers serve."""

from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from rankstream.cli.options import (
    Json,
    PackageFile,
    Wait,
    with_settings,
)
from rankstream.cli.output import print_json, print_table, printable

if TYPE_CHECKING:
    from rankstream.models.wire.messages import Experiment
    from rankstream.stream.parameters.publishing import Change
    from rankstream.stream.settings import Settings
    from rankstream.stream.tools.status import Status

Name = Annotated[str, Argument(metavar="NAME", help="The algorithm's name.")]
Version = Annotated[str | None, Option(help="Needed only where several versions are in use.")]


@with_settings()
def publish(
    settings: "Settings",
    package: PackageFile,
    timeout: Wait = 300,
    json: Json = False,
) -> None:
    """Make the workers serve a package. If one refuses it, they all stay on the old one.

    Example: rankstream publish shop.zip
    """
    from rankstream.models.packages.package import Package
    from rankstream.stream.parameters.publishing import Publisher

    opened = Package(package)
    print_change(Publisher(settings, timeout).publish(opened), json)


@with_settings()
def rollback(
    settings: "Settings",
    name: Name,
    version: Version = None,
    timeout: Wait = 300,
    json: Json = False,
) -> None:
    """Go back to the package that was published before the current one.

    Example: rankstream rollback shop
    """
    from rankstream.stream.parameters.publishing import Publisher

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
    from rankstream.stream.parameters.publishing import Publisher

    print_change(Publisher(settings).retire(name, version), json)


@with_settings()
def status(
    settings: "Settings",
    json: Json = False,
) -> None:
    """Show what is published, and what each live worker serves.

    Example: rankstream status --json
    """
    from rankstream.models.errors import Unavailable
    from rankstream.stream.tools.status import read_status

    found = read_status(settings)
    if json:
        print_json(found)
    else:
        _print_status(found)
    if found.trouble:
        raise Unavailable(found.trouble)


def _print_status(found: "Status") -> None:
    if found.published:
        rows = ((p.algorithm, p.version, p.parameters, p.label, " ".join(p.previous) or None) for p in found.published)
        print_table(("algorithm", "version", "package", "label", "previous"), rows)
    else:
        print("Nothing is published.")
    print()
    serving = [(worker, entry) for worker in found.workers for entry in worker.serving]
    if serving:
        print_table(
            ("worker", "algorithm", "version", "package", "partitions", "lag", "state"),
            (
                (w.worker, e.algorithm, e.version, e.parameters, len(w.partitions), w.lag, w.trouble or "ready")
                for w, e in serving
            ),
        )
    else:
        print("The workers are unknown." if found.trouble else "No worker is running.")
    for group, lag in found.lag.items():
        print(f"Requests waiting for {printable(group)}: {lag:,}")
    for published in found.published:
        if published.experiment:
            print(f"\n{printable(published.algorithm)} runs {_described(published.experiment)}")
        if published.trouble:
            print(f"\nPackage {published.parameters} is {published.trouble}.")
    for worker, entry in serving:
        if entry.refusal:
            print(f"\n{printable(f'{worker.worker} last refused {entry.refusal.parameters}: {entry.refusal.reason}')}")


def print_change(change: "Change", json: bool) -> None:
    import msgspec

    state, count = change.state, len(change.workers)
    name = printable(f"{state.algorithm} version {state.version}")
    if json:
        print_json({**msgspec.structs.asdict(state), "workers": change.workers})
    elif state.parameters is None:
        print(f"{name} is retired")
    elif count:
        print(f"{name} now serves package {state.parameters}, on {count} worker{'s' * (count > 1)}")
    else:
        print(f"package {state.parameters} is published; no worker runs {name} yet")
    if state.running and not json:
        print(_described(state.running))


def _described(experiment: "Experiment") -> str:
    parts = (
        f"{one.name} ({one.parameters}) {'shadows' if one.shadow else 'has'} {one.percent:g}%"
        for one in experiment.variants
    )
    return printable(f"experiment {experiment.name}, by {experiment.by}: {', '.join(parts)}")
