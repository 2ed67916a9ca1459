"""The start, ramp and stop of an experiment. Each is a new desired state, which the workers must accept."""

import re
import time
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import NamedTuple

from msgspec import ValidationError, convert, to_builtins
from msgspec.structs import replace

from rankstream.features.errors import RankstreamError, suggest
from rankstream.models.packages.package import Package
from rankstream.ranking.experiments import with_shares
from rankstream.ranking.messages.states import CONTROL, DesiredState, Variant
from rankstream.stream.deployment.heartbeats import read_heartbeats
from rankstream.stream.deployment.publisher import Change, Publisher, succeeded_by
from rankstream.stream.telemetry.live import ViewStatus, worst_reports

_BACKFILL_S = 15.0


class VariantSpec(NamedTuple):
    """A variant as the user asks for it."""

    name: str
    package: Package
    percent: float
    shadow: bool = False


def start(
    publisher: Publisher, algorithm: str, version: str | None, name: str, by: str, specs: Sequence[VariantSpec]
) -> Change:
    """Start an experiment. `name` salts the assignment, so each experiment divides the units anew."""
    names = [CONTROL, *(spec.name for spec in specs)]
    for given in (name, *names):
        if not re.fullmatch(r"\w[\w.+-]{0,59}", given) or names.count(given) > 1:
            raise RankstreamError(
                f"{given!r} cannot be a name: use letters, digits and _.+-, each name once, and not control"
            )

    control = publisher.package_of(publisher.find(algorithm, version))
    answering = [spec.package for spec in specs if not spec.shadow]
    new_counters = _counters_of(answering) - _counters_of([control] if control else [])
    percents = {spec.name: spec.percent for spec in specs}
    must_wait = bool(_unready(publisher, new_counters))

    def decide(state: DesiredState) -> DesiredState:
        if state.variants:
            raise RankstreamError(f"experiment {state.experiment} is running on {algorithm}; stop it first")
        variants = [
            Variant(
                spec.name,
                spec.package.manifest.algorithm,
                spec.package.manifest.version,
                spec.package.id,
                (),
                spec.shadow,
            )
            for spec in specs
        ]
        shared = with_shares(variants, percents)
        shared = with_shares(shared, dict.fromkeys(percents, 0)) if must_wait else shared
        try:
            state = convert(to_builtins(replace(state, variants=shared, experiment=name, by=by)), DesiredState)
        except ValidationError as error:
            raise RankstreamError(f"an experiment has at most 20 variants, and is by a shared field: {error}") from None
        for spec in specs:
            publisher.stores.put(spec.package)
        return state

    change = publisher.amend(algorithm, version, decide)
    if not must_wait:
        return change
    # The variants have no users yet, while their packages' backfills fill the counters.
    deadline = time.monotonic() + _BACKFILL_S
    while _unready(publisher, new_counters) and time.monotonic() < deadline:
        time.sleep(0.2)
    for counter in _unready(publisher, new_counters):
        stop(publisher, algorithm, change.state.version)
        raise RankstreamError(
            f"the new counter {counter.name!r} is {counter.state}, so a variant would get stale_data; train it on the "
            f"log that was collected up to now, or run `rankstream counter accept {counter.name}`"
        )
    return ramp(publisher, algorithm, change.state.version, percents)


def _counters_of(packages: Iterable[Package]) -> set[str]:
    return {counter_id.rpartition(":")[0] for package in packages for counter_id in package.manifest.backfills}


def _unready(publisher: Publisher, counters: Set[str]) -> list[ViewStatus]:
    """The workers' reports on those of some counters whose readers would be degraded."""
    reports = worst_reports(view for worker in read_heartbeats(publisher.stores.serving) for view in worker.live)
    return [one for one in reports if one.kind == "counter" and one.name in counters and one.state != "current"]


def ramp(publisher: Publisher, algorithm: str, version: str | None, percents: Mapping[str, float]) -> Change:
    """Give some variants new shares."""

    def decide(state: DesiredState) -> DesiredState:
        for name in percents:
            _variant(state, name)
        return replace(state, variants=with_shares(state.variants, percents))

    return publisher.amend(algorithm, version, decide)


def stop(publisher: Publisher, algorithm: str, version: str | None, keep: str = CONTROL) -> Change:
    """End the experiment, and give everyone the package of the variant that is kept, with its version's code."""
    running = publisher.find(algorithm, version)
    winner = _variant(running, keep) if keep != CONTROL or not running.variants else None
    if winner and winner.algorithm != algorithm:
        raise RankstreamError(
            f"{keep} is a package of {winner.algorithm}: publish it, and have clients ask for that. To ship other code "
            f"under one name, make it a version of {algorithm}"
        )
    is_other_version = winner is not None and winner.version != running.version
    promotion = publisher.promote(algorithm, running.version, winner) if winner and is_other_version else None

    def decide(state: DesiredState) -> DesiredState:
        if winner and not is_other_version:
            state = succeeded_by(state, _variant(state, keep).parameters)
        return replace(state, variants=(), experiment="", by="user")

    ending = publisher.amend(algorithm, running.version, decide)
    return promotion or ending


def _variant(state: DesiredState, name: str) -> Variant:
    variants = {variant.name: variant for variant in state.variants}
    if not variants:
        raise RankstreamError(f"no experiment is running on {state.algorithm}")
    if name not in variants:
        raise RankstreamError(f"experiment {state.experiment} has no variant {name!r}; {suggest(name, variants)}")
    return variants[name]
