"""The choice of a new package's golden requests: some ordinary ones, and any that show a feature present or missing."""

import random
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache, partial
from typing import Any

import msgspec

from rankstream.features.columns.keys import Key
from rankstream.features.columns.types import DataType, field_types
from rankstream.features.errors import BadValue, isolating
from rankstream.features.graph.counters import Leaderboard
from rankstream.features.runtime.row_cache import Row
from rankstream.models.errors import PackageError
from rankstream.models.packages.manifest import table_member
from rankstream.models.packages.package import LocalPackage
from rankstream.models.packages.table_file import row_groups
from rankstream.offline.data.logged import Logged
from rankstream.offline.data.visitors import unit_of
from rankstream.offline.training.recombination import Likeness, Recombiner, fits
from rankstream.ranking.goldens.inputs import input_types, inputs_of, without_unread
from rankstream.ranking.goldens.records import Golden, Inputs, MadeUpRow
from rankstream.ranking.goldens.replay import completed, compute, for_goldens, replay
from rankstream.ranking.pipeline.binding import BoundProgram

_ORDINARY_REQUESTS = 16
_ACTIONS = 16
_SAMPLED_ROWS = 200
_TRIES = 16
"""To show a case that a logged request shows."""
UNKNOWN = "<unknown>"
"""A key that no table has."""

Samples = Mapping[str, Sequence[Row]]
"""Some rows of each live table."""
Case = tuple[str, int]
"""A feature, and whether it is missing, zero or empty, or anything else."""


def from_logged(bound: BoundProgram, sample: Iterable[Logged], live: Samples) -> list[Golden]:
    """Goldens that are made up from these examples. Raises what the feature code raises on one of these."""
    sample = [logged for logged in sample if logged.example.actions]
    bound = for_goldens(bound, with_rules=True)
    requests = [inputs_of(bound, logged.example) for logged in sample]
    return _made_up(bound, requests, live, [unit_of(logged, None)[1] for logged in sample])


def _made_up(bound: BoundProgram, logged: list[Inputs], live: Samples, users: Sequence[int] = ()) -> list[Golden]:
    unknown = set[tuple[str, Key]]()
    rows = _MadeUpRows(bound, live, lambda table, key: (table, key) not in unknown and UNKNOWN not in key)
    real = _all_computed(
        completed(bound, lambda table, key: rows.get(table, key) if rows.is_live(table) else unknown.add((table, key))),
        logged,
    )
    recombiner = Recombiner(logged, input_types(bound), _catalogue(bound, logged), users)
    bound = completed(bound, rows.get)
    made: list[Golden] = []
    failure: Exception | None = None
    for likeness in Likeness:
        covered = {case for golden in made for case, _ in _cases(golden)}
        lacking = {case: golden.inputs for golden in real for case, _ in _cases(golden) if case not in covered}
        if made and likeness == Likeness.SAME_VALUES:
            break
        patterns = list({id(inputs): inputs for inputs in lacking.values()}.values()) * _TRIES if made else logged * 2
        requests = _with_counters(bound, [recombiner.like(inputs, likeness) for inputs in patterns], logged)
        results = isolating(partial(compute, bound), requests)
        failure = next((result for result in results if isinstance(result, Exception)), failure)
        passed = [result for result in results if isinstance(result, Golden)]
        made += _telling(passed, covered) if made else passed
    if failure and not made:
        raise PackageError(
            f"golden requests get made-up ids, and on each of them {failure}; the code must accept a new user"
        )
    return _chosen(bound, made, rows)


def from_goldens(bound: BoundProgram, earlier: Sequence[Golden], *, with_rules: bool) -> list[Golden]:
    """Goldens from another package's, with results and made-up rows from this one's tables."""
    goldens = _recomputed(for_goldens(bound, with_rules=with_rules), earlier)
    return goldens if with_rules else [msgspec.structs.replace(golden, rules=None) for golden in goldens]


def _recomputed(bound: BoundProgram, earlier: Sequence[Golden]) -> list[Golden]:
    requests = [without_unread(bound, golden.inputs) for golden in earlier]
    live = _samples_in(earlier, bound)
    if any(golden.rows is None for golden in earlier):
        return _made_up(bound, [inputs for inputs in requests if inputs["action"]], live)
    keys = {(row.table, row.key) for golden in earlier for row in golden.rows or ()}
    rows = _MadeUpRows(bound, live, lambda table, key: (table, key) in keys)
    return _chosen(bound, _all_computed(completed(bound, rows.get), requests), rows)


def _samples_in(goldens: Sequence[Golden], bound: BoundProgram) -> dict[str, Sequence[Row]]:
    """The rows of live tables that some golden requests hold."""
    rows = [row for golden in goldens for row in golden.rows or ()]
    return {
        table.name: [dict.fromkeys(table.columns) | row.columns for row in rows if row.table == table.name]
        for table in bound.algorithm.live_tables
    }


class _MadeUpRows:
    """Gives a made-up key the cells of one of the table's rows, which the package holds anyway.

    No package may hold a live table's rows, so each cell of one is from another row.
    """

    def __init__(self, bound: BoundProgram, live: Samples, is_made_up: Callable[[str, Key], bool]) -> None:
        self._bound, self._live, self._is_made_up = bound, live, is_made_up
        self._sample = cache(self._read_sample)
        self.given: dict[tuple[str, Key], Row] = {}

    def get(self, table: str, key: Key) -> Row | None:
        if not (self._is_made_up(table, key) and self._sample(table)):
            return None
        choose = partial(random.Random(repr(key)).choice, sample := self._sample(table))
        self.given[table, key] = row = {name: choose()[name] for name in sample[0]} if self.is_live(table) else choose()
        return row

    def is_live(self, table: str) -> bool:
        return table not in self._bound.parameters.manifest.tables

    def _read_sample(self, table: str) -> list[Row]:
        if self.is_live(table):
            return list(self._live.get(table, ()))
        package = self._bound.parameters.package
        assert isinstance(package, LocalPackage)
        with package.open(table_member(table)) as file:
            info = package.manifest.tables[table]
            group = next(row_groups(file, info), None)
        if group is None:
            return []
        positions = random.Random(0).sample(range(len(group)), min(len(group), _SAMPLED_ROWS))
        return list(group.select(list(info.columns)).take(positions).to_pylist())


def _catalogue(bound: BoundProgram, logged: Sequence[Inputs]) -> Iterator[Any]:
    """The keys and rows that were read of each table that has the actions' ids."""
    ids = {str(action.get("id")) for inputs in logged for action in inputs["action"]}
    lists = (
        value for inputs in logged for value in (inputs.get("shared") or {}).values() if isinstance(value, list | tuple)
    )
    keys = sorted(ids | {str(item) for items in lists for item in items if isinstance(item, str | int)})
    for name in (
        name
        for name, table in bound.program.plan.tables.items()
        if name in bound.parameters.manifest.tables and table.key_size == 1
    ):
        found = {
            key: row
            for key, row in zip(keys, bound.parameters.required_package.fetch({name: keys})[name], strict=True)
            if row is not None
        }
        if not ids.isdisjoint(found):
            yield from found
            yield from (
                [row[column] for column, kind in bound.program.plan.columns[name].items() if not kind.size]
                for row in found.values()
            )


def _with_counters(bound: BoundProgram, requests: list[Inputs], logged: Sequence[Inputs]) -> list[Inputs]:
    """Each key that a request reads gets one of the counter's logged counts, or a list of its logged actions."""
    seen: dict[str, list[Any]] = defaultdict(list)
    for inputs in logged:
        for name, reading in inputs.get("counters", {}).items():
            seen[name] += reading["rows"]
    generator, tables = random.Random(0), {table.id: table for table in bound.program.plan.counter_tables}
    actions = {name: [cell for row in rows for cell in row if isinstance(cell, str)] for name, rows in seen.items()}

    def made_up_row(name: str) -> Any:
        row = generator.choice(seen[name])
        if not isinstance(tables[name], Leaderboard):
            return generator.choices(actions[name], k=len(row)) if tables[name].size else row
        leaders = list(dict.fromkeys(generator.choices(actions[name], k=len(row) // 2)))
        return [*leaders, *row[len(row) // 2 :][: len(leaders)]]

    def keys_read(some: Sequence[Inputs]) -> list[dict[str, Any]]:
        batch = replay(bound, some)
        return [batch.reader.counter_readings(number) or {} for number in range(len(some))]

    for _ in range(2 * any(seen.values())):  # One counter's row can be the key of another.
        for inputs, readings in zip(requests, isolating(keys_read, requests), strict=True):
            for name, reading in readings.items() if isinstance(readings, dict) else ():
                known = inputs.setdefault("counters", {}).setdefault(name, {"keys": [], "rows": []})
                for key in sorted(set(reading.keys) - set(known["keys"])) if seen[name] else ():
                    known["keys"].append(key)
                    known["rows"].append(made_up_row(name))
    return requests


def _all_computed(bound: BoundProgram, requests: Sequence[Inputs]) -> list[Golden]:
    try:
        return compute(bound, requests) if requests else []
    except BadValue as error:
        raise PackageError(str(error)) from None


def _telling(candidates: Sequence[Golden], covered: set[Case]) -> list[Golden]:
    """Those that add a case."""
    kept = []
    for golden in candidates:
        cases = {case for case, _ in _cases(golden)} - covered
        if cases:
            covered = covered | cases
            kept.append(golden)
    return kept


def _chosen(bound: BoundProgram, candidates: Sequence[Golden], rows: _MadeUpRows) -> list[Golden]:
    types, bound = input_types(bound), completed(bound, rows.get)
    blanks = [
        {name: blank(value, types[name]) for name, value in golden.inputs.items() if name != "counters"}
        for golden in candidates[:1]
        for blank in (_unknown_keys, _empty_fields)
    ]
    # The code need not accept a request that never occurred.
    accepted = [result for result in isolating(partial(compute, bound), blanks) if isinstance(result, Golden)]
    stride = max(1, len(candidates) // _ORDINARY_REQUESTS)
    covered: set[Case] = set()
    requests = []
    for position, golden in enumerate([*candidates, *accepted]):
        actions, kept = golden.inputs["action"], set()
        for case, row in _cases(golden):
            if case not in covered:
                covered.add(case)
                kept.add(row % len(actions))
        if kept or position % stride == 0:
            kept.update(range(min(_ACTIONS, len(actions))))
            requests.append(golden.inputs | {"action": [actions[row] for row in sorted(kept)]})
    rows.given.clear()
    results = isolating(partial(compute, completed(bound, rows.get)), requests)
    chosen = [result for result in results if isinstance(result, Golden)]
    read = bound.program.plan.columns
    made_up = [
        MadeUpRow(table, key, {name: _plain(row[name]) for name in read[table]})
        for (table, key), row in rows.given.items()
    ]
    # A replay takes all the goldens' rows together, so the first carries them.
    return [msgspec.structs.replace(golden, rows=[] if number else made_up) for number, golden in enumerate(chosen)]


def _plain(cell: Any) -> Any:
    return cell.tolist() if hasattr(cell, "tolist") else cell


def _cases(golden: Golden) -> Iterator[tuple[Case, int]]:
    """Each with a row that shows it."""
    for name, values in golden.features.items():
        for row, value in enumerate(values):
            yield (name, 0 if value is None else 1 + bool(value)), row
    for effect in golden.rules or ():
        yield from (((effect.title, utility is None), row) for row, utility in enumerate(effect.utilities))


def _unknown_keys(value: Any, declared: DataType) -> Any:
    """The same inputs, with keys that no table has."""
    if isinstance(value, list | tuple):
        return [_unknown_keys(item, declared.item or declared) for item in value]
    if isinstance(value, dict) and declared.kind == "struct":
        types = field_types(declared.owner)
        return {name: _unknown_keys(item, types.get(name, declared)) for name, item in value.items()}
    return UNKNOWN if fits(UNKNOWN, declared) else value


def _empty_fields(value: Any, declared: DataType) -> Any:
    """The same inputs, with nothing in each field that allows it."""
    if isinstance(value, list | tuple) and declared.item and declared.item.kind == "struct":
        return [_empty_fields(item, declared.item) for item in value]
    if isinstance(value, dict) and declared.kind == "struct":
        types = field_types(declared.owner)
        return {name: _empty_fields(item, types.get(name, declared)) for name, item in value.items()}
    return None if fits(None, declared) else [] if fits([], declared) else value
