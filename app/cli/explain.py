"""Commands that look into a ranking and its cost."""

import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import BadParameter, Option

from rankstream.cli.options import Algo, Json, LogFile, MaybeData, MaybePackage, Set, one_log, with_settings
from rankstream.cli.output import print_json, print_table, printable, progress

if TYPE_CHECKING:
    from rankstream.offline.debugging.explanation import Contrast, Explanation
    from rankstream.stream.settings import Settings

_WEIGHTIEST = 8


@with_settings("packages")
def explain(
    settings: "Settings",
    algo: Algo,
    file: LogFile = None,
    data: MaybeData = None,
    parameters: MaybePackage = None,
    id_: Annotated[
        str | None,
        Option("--id", metavar="ID", help="The id of the request to explain. By default it is the first request."),
    ] = None,
    why: Annotated[
        tuple[str, str] | None,
        Option(metavar="X Y", help="Two actions whose order to explain. By default they are the top two."),
    ] = None,
    action: Annotated[list[str] | None, Option(metavar="ID", help="Show all of this action's features.")] = None,
    json: Json = False,
) -> None:
    """Show one request's feature values, their SHAP contributions, and why one action ranks above another.

    A collected request is replayed with the package and the live data of its time, unless --parameters is given.

    Example: rankstream explain algorithm.py --parameters shop.zip --data data/shop --id visit-7
    """
    import msgspec

    from rankstream.api.explainer import explain_logged
    from rankstream.models.packages.package import Package
    from rankstream.ranking.algorithms.loader import load_algorithm

    algorithm, package = load_algorithm(algo), Package(parameters) if parameters else None
    with one_log(file, data) as log:
        found = explain_logged(algorithm, log, id_, package, lambda: settings).report
    pair = why or [explained.id for explained in found.actions[:2]]
    contrast = found.contrast(*pair) if len(pair) == 2 else None
    if json:
        print_json(msgspec.structs.asdict(found) | {"why": contrast})
    else:
        _print_explanation(found, contrast, action or [])


def _print_explanation(found: "Explanation", contrast: "Contrast | None", detailed: list[str]) -> None:
    print(printable(f"request {found.id}, package {found.parameters}; contributions start from {found.baseline:.4f}"))
    if found.link != "identity":
        print("They add up to a raw score" + (", the log-odds of the score." if found.link == "logistic" else "."))
    if found.replay:
        print(printable(str(found.replay)))
    rows: list[tuple[Any, ...]] = []
    for action in found.actions:
        top = sorted(action.contributions.items(), key=lambda item: -abs(item[1]))[:3]
        reasons = ", ".join(f"{name}={_short(action.features.get(name))} ({share:+.3f})" for name, share in top)
        moves = "; ".join(f"{move.label}: {move}" for move in action.own_moves)
        rows.append((action.rank, action.input_rank, action.id, action.score and f"{action.score:.4f}", reasons, moves))
    headers = ["rank", "was", "action", "score", "largest contributions", "moved by" * any(row[-1] for row in rows)]
    if found.provenance:
        headers[1] = "found by"
        rows = [(rank, ", ".join(found.provenance.sources_of(name)), name, *rest) for rank, _, name, *rest in rows]
    print()
    print_table(headers, rows)
    for action in map(found.action, detailed):
        print()
        shares = sorted(action.contributions.items(), key=lambda item: -abs(item[1]))
        print_table(
            (str(action.id), "value", "contribution"),
            ((n, _short(action.features.get(n)), f"{s:+.4f}") for n, s in shares),
        )
    if contrast:
        print()
        for action in map(found.action, (contrast.higher, contrast.lower)):
            if action.removal:
                print(printable(f"{action.id} is not in the ranking: {action.removal}"))
        if contrast.decided_by and found.action(contrast.lower).rank:
            print(printable(f"{contrast.higher} was put above {contrast.lower} by {contrast.decided_by}."))
    if contrast and contrast.reasons:
        pair = f"{contrast.higher} ranks above {contrast.lower}"
        opening = "By the scores alone" if contrast.decided_by else f"Why {pair}"
        print(printable(f"{opening}; their scores differ by {contrast.gap:+.4f}:"))
        lines = [(r.feature, _short(r.higher), _short(r.lower), r.contribution) for r in contrast.reasons[:_WEIGHTIEST]]
        rest = contrast.reasons[_WEIGHTIEST:]
        if rest:
            lines.append((f"({len(rest)} others)", "", "", sum(reason.contribution for reason in rest)))
        header = ("feature", str(contrast.higher), str(contrast.lower), "contribution")
        print_table(header, ((*line, f"{share:+.4f}") for *line, share in lines))


def _short(value: Any) -> str:
    from rankstream.features.errors import brief

    return "missing" if value is None else f"{value:.4g}" if isinstance(value, float) else brief(value)


def profile(
    algo: Algo,
    file: LogFile = None,
    data: MaybeData = None,
    parameters: MaybePackage = None,
    requests: Annotated[int, Option(min=1, help="How many requests to run, in batches of 32.")] = 1_000,
    set_: Set = None,
    json: Json = False,
) -> None:
    """Show each feature's and value's time, calls and memo hit rate, and what would gain from memoize or vectorized.

    Example: rankstream profile algorithm.py --data data/shop
    """
    from rankstream.models.packages.package import Package
    from rankstream.offline.debugging import profiles
    from rankstream.offline.materialize.log_sources import load_for_log
    from rankstream.offline.materialize.materializer import Materializer
    from rankstream.ranking.algorithms.hyperparameters import parse_assignments
    from rankstream.ranking.algorithms.loader import load_algorithm

    if parameters and set_:
        raise BadParameter("a package has its own hyperparameters", param_hint="--set")
    with one_log(file, data) as log, tempfile.TemporaryDirectory() as folder, progress() as tell:
        if parameters:
            bound = load_for_log(load_algorithm(algo), Package(parameters), log, Path(folder))
            costs = profiles.profile_as_served(bound, profiles.first_requests(bound, log, requests))
        else:
            materializer = Materializer(algo, log, Path(folder), overrides=parse_assignments(set_ or ()), progress=tell)
            costs = profiles.profile_as_trained(materializer, requests)
    if json:
        print_json(costs)
        return
    print(f"Features take {sum(cost.us_per_request for cost in costs):,.0f} µs a request.\n")
    print_table(
        ("node", "µs a request", "share", "calls", "memo hits"),
        (
            (
                c.name,
                f"{c.us_per_request:.1f}",
                f"{c.share:.0%}",
                c.calls,
                None if c.memo_hit_rate is None else f"{c.memo_hit_rate:.0%}",
            )
            for c in costs
        ),
    )
    for advice in filter(None, (cost.advice for cost in costs)):
        print(f"\nTry to {printable(advice)}.")
