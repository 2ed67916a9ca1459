"""All that the stages need of one algorithm and one package. It is resolved once, when the package loads."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any, NamedTuple, NoReturn

from rankstream.features.columns.frame import Constants
from rankstream.features.columns.keys import Key
from rankstream.features.columns.types import nested_types
from rankstream.features.compiler.plan import Plan
from rankstream.features.compiler.planner import compile_plan
from rankstream.features.errors import Unavailable
from rankstream.features.graph.counters import ACTION_KEY, CounterTable
from rankstream.features.graph.feature_graph import FeatureGraph
from rankstream.features.graph.functions import Call
from rankstream.features.graph.nodes import Expression, Op, RequestWide
from rankstream.features.graph.sources import Blob, ModelScore
from rankstream.features.graph.tables import Lookup, Table
from rankstream.features.runtime.counters import CounterStore
from rankstream.features.runtime.evaluator import Evaluator
from rankstream.features.runtime.live_tables import LiveTables
from rankstream.features.runtime.row_cache import CachedTables, RowCache, RowStore
from rankstream.models.backends.scorer import Scorer
from rankstream.models.errors import PackageError
from rankstream.models.packages.manifest import Manifest, blob_member
from rankstream.models.packages.reader import PackageReader
from rankstream.ranking.algorithms.algorithm import Algorithm
from rankstream.ranking.algorithms.blend import blend_of, model_term, score_expression
from rankstream.ranking.algorithms.hyperparameters import Hyperparameters
from rankstream.ranking.formats.request_decoder import RequestDecoder
from rankstream.ranking.messages.requests import AnyRequest, Request
from rankstream.ranking.pipeline.compatibility import check_package, lacking
from rankstream.ranking.slate.policy import BoundRule, Policy
from rankstream.ranking.slate.rules import Adjust, Filter

FIRST_STAGE = "<first stage>"


class Term(NamedTuple):
    """One part of the weighted sum that actions are ranked by."""

    name: str
    weight: float
    model: ModelScore | None
    """The model that gives it. Without one, it is the plan's output `<name>`."""


class Shortlister(NamedTuple):
    """A first stage: a cheap score that chooses `size` actions, and the rules that it heeds, with their values."""

    size: int
    scores: Evaluator
    rules: Sequence[BoundRule]
    rule_values: Evaluator


class _NoRows:
    def fetch(self, wanted: Mapping[str, Sequence[Key]], deadline: float | None = None) -> NoReturn:
        raise Unavailable("no package is published")


@dataclass(frozen=True, eq=False)
class Context:
    """One algorithm's code, bound to a package or to none. Only the caches that it points to ever change."""

    algorithm: Algorithm
    hyperparameters: Hyperparameters
    decoder: RequestDecoder[AnyRequest]
    policy: Policy
    features: Evaluator
    """The evaluator of the features, and of the values that the score and the rules read."""
    fallback_values: Mapping[str, Evaluator]
    """The evaluator of each rule that a degraded response can apply, by the rule's title."""
    tables: CachedTables
    rows: RowStore
    counters: CounterStore | None
    reads_counters: bool
    live: LiveTables | None = None
    """The source of the live tables. With none, `tables` must have them."""
    counter_keys: Sequence[Evaluator] = ()
    """The evaluators of the keys that counters take from a request: those that need no table, and the others."""
    shortlister: Shortlister | None = None
    package_id: str | None = None
    package: PackageReader | None = None
    models: Mapping[str, Scorer] = field(default_factory=dict)
    terms: Sequence[Term] = ()
    """The parts of the score. There are none if the models only predict."""
    model_features: Mapping[str, Evaluator] = field(default_factory=dict)
    """The evaluator of each model's features alone."""
    formula_features: tuple[str, ...] = ()
    """The features that only a formula of the score reads, and no model."""

    @property
    def manifest(self) -> Manifest:
        """The manifest of a context that has a package."""
        assert self.package
        return self.package.manifest

    @cached_property
    def slate_rules(self) -> Sequence[BoundRule]:
        """The rules for `slate`.

        A filter that a first stage has heeded is done: among fewer actions, it might differ.
        """
        done = (
            [rule.title for rule in self.shortlister.rules if isinstance(rule.rule, Filter)] if self.shortlister else []
        )
        return [rule for rule in self.policy.rules if not (rule.title in done and rule.plan.has(RequestWide))]

    @property
    def tables_read(self) -> list[Table]:
        """The packaged and the live tables that its features, rules, first stage and counters' keys read."""
        return list({name: table for plan in self._plans for name, table in plan.tables.items()}.values())

    @property
    def counters_read(self) -> list[CounterTable]:
        """The counters that they read."""
        return list(dict.fromkeys(table for plan in self._plans for table in plan.counter_tables))

    @property
    def _plans(self) -> list[Plan]:
        first_stage = (self.shortlister.scores,) if self.shortlister else ()
        evaluators = (self.features, *self.model_features.values(), *first_stage, *self.counter_keys)
        return [*(evaluator.plan for evaluator in evaluators), *(rule.plan for rule in self.policy.rules)]

    def computing(self, features: Evaluator, **changes: Any) -> "Context":
        """A copy that computes other features, for every action."""
        changes.setdefault("shortlister", None)
        return replace(self, features=features, formula_features=(), **changes)


@lru_cache(64)
def _decoder(graph: FeatureGraph) -> RequestDecoder[AnyRequest]:
    """One for all of a graph's packages, since msgspec keeps what it has learnt of each new type."""
    return RequestDecoder(Request, graph)


def bare_context(
    algorithm: Algorithm,
    hyperparameters: Hyperparameters | None = None,
    counters: CounterStore | None = None,
    constants: Constants | None = None,
    live: LiveTables | None = None,
) -> Context:
    """The context of an algorithm that has no package, and so no table, blob or model."""
    hyperparameters = hyperparameters or algorithm.hyperparameters()
    policy, constants = algorithm.policy(hyperparameters), constants or Constants(hyperparameters.values)
    return Context(
        algorithm,
        hyperparameters,
        _decoder(algorithm.graph),
        policy,
        Evaluator(algorithm.plan((), hyperparameters), constants),
        {rule.title: Evaluator(rule.plan, constants) for rule in policy.rules if not rule.plan.has(ModelScore)},
        CachedTables(algorithm.plan((), hyperparameters, extra=policy.inputs).packaged_columns),
        _NoRows(),
        counters,
        bool(algorithm.counter_tables),
        live,
        _counter_keys(algorithm, constants, lambda plan: not (plan.packaged_columns or plan.blobs)),
    )


def _counter_keys(algorithm: Algorithm, constants: Constants, can_compute: Callable[[Plan], bool]) -> list[Evaluator]:
    groups: dict[bool, dict[str, Expression]] = {}
    for table in algorithm.counter_tables:
        for part, node in table.key_nodes.items():
            plan = compile_plan(algorithm.graph, (), extra=(outputs := {f"<{table.name} {part}>": node}))
            if part != ACTION_KEY and can_compute(plan):
                groups.setdefault(plan.has(Lookup), {}).update(outputs)
    return [Evaluator(compile_plan(algorithm.graph, (), extra=outputs), constants) for outputs in groups.values()]


def crash_safe_context(
    algorithm: Algorithm, package_id: str | None, hyperparameters: Hyperparameters | None
) -> Context:
    """A context that runs none of the user's code and reads no store, for requests that have crashed a process."""
    context = bare_context(algorithm, hyperparameters)
    rules = (rule for rule in context.policy.rules if not isinstance(rule.rule, Adjust))
    # A type's `__post_init__` may set the fields that a rule reads, and its mirror does not run that.
    roots = filter(None, (algorithm.graph.shared_type, algorithm.graph.action_type, algorithm.graph.slot_type))
    classes = (getattr(info, "cls", None) for root in roots for _, info in nested_types(root))
    unsafe = (Op,) if any(hasattr(cls, "__post_init__") for cls in classes) else (Call, Blob, Lookup, ModelScore)
    safe = (rule.title for rule in rules if not rule.plan.has(*unsafe))
    return replace(
        context,
        decoder=RequestDecoder(Request, algorithm.graph, mirrored=True),
        fallback_values={title: context.fallback_values[title] for title in safe},
        package_id=package_id,
        counter_keys=[evaluator for evaluator in context.counter_keys if not evaluator.plan.has(*unsafe)],
    )


def package_context(
    algorithm: Algorithm,
    package: PackageReader,
    *,
    cache: RowCache | None = None,
    counters: CounterStore | None = None,
    live: LiveTables | None = None,
    hyperparameters: Hyperparameters | None = None,
    compiled: bool = True,
) -> Context:
    """The context of a package. It raises `PackageError` if the package's models, tables or blobs do not fit the code.

    `hyperparameters` replace the package's rules, exploration and score. It does not replay the goldens. Unless it is
    `compiled`, the models' own libraries score.
    """
    manifest, features = package.manifest, check_package(algorithm, package.manifest)
    settings = hyperparameters or Hyperparameters.of(manifest)
    constants = Constants(settings.values, lambda name: package.read(blob_member(name)), revision=manifest.revision)
    context = bare_context(algorithm, settings, counters, constants, live)
    declared = {name: resolved.model.scorer for name, resolved in algorithm.models(settings).items()}
    models = {
        name: Scorer(name, info, package.read, declared.get(name), compiled) for name, info in manifest.models.items()
    }
    terms = [Term(name, weight, model_term(name, models)) for name, weight in blend_of(settings, models).items()]
    if not settings.score and any(len(models[term.name].info.classes or ()) > 2 for term in terms):
        terms = []

    def evaluator(
        extra: Mapping[str, Expression], of_models: Iterable[str] = (), others: Iterable[str] = ()
    ) -> Evaluator:
        names = dict.fromkeys([*(name for model in of_models for name in features[model]), *others])
        plan = algorithm.plan(names, settings, extra=extra, models=features)
        return Evaluator(plan, constants, lambda op, batch: models[op.model].score(batch, op.class_name))

    values = term_values(algorithm, terms, models) | context.policy.inputs
    whole = evaluator(values | first_stage_value(algorithm, settings, models), models).plan
    if lack := lacking(whole, manifest):
        raise PackageError(f"a rule or the score reads {lack}, which the package lacks; `rankstream pack` can add it")
    ranked_by = [term.model for term in terms if term.model]
    for op in (*ranked_by, *whole.scores):
        models[op.model].column(op.class_name)
    counter_keys, columns = (
        _counter_keys(algorithm, constants, lambda plan: not lacking(plan, manifest)),
        whole.packaged_columns,
    )
    for name, of_table in (pair for keys in counter_keys for pair in keys.plan.packaged_columns.items()):
        columns[name] = columns.get(name, {}) | of_table
    read = evaluator(term_values(algorithm, terms, models)).plan
    in_formulas = [d.name for d in algorithm.graph.definitions if d.is_feature and d.expression in read.step_ids]
    of_models = {name for model in (*read.models, *(op.model for op in ranked_by)) for name in features[model]}
    return replace(
        context,
        counter_keys=counter_keys,
        formula_features=tuple(name for name in in_formulas if name not in of_models),
        features=evaluator(values, [op.model for op in ranked_by] if terms else models, in_formulas),
        tables=CachedTables(columns, cache, manifest.digest),
        rows=package,
        shortlister=shortlister_of(context, models, evaluator),
        package_id=package.id,
        package=package,
        models=models,
        terms=terms,
        model_features={name: evaluator({}, [name]) for name in models},
    )


def term_values(algorithm: Algorithm, terms: Iterable[Term], models: Collection[str]) -> dict[str, Expression]:
    """The plan's outputs for those terms that are values of the graph."""
    return {f"<{name}>": score_expression(algorithm.graph, name, models) for name, _, model in terms if not model}


def first_stage_value(
    algorithm: Algorithm, settings: Hyperparameters, models: Collection[str]
) -> dict[str, Expression]:
    """The plan's output for the score of the first stage, if there is one."""
    name = settings.first_stage.score
    return {FIRST_STAGE: score_expression(algorithm.graph, name, models)} if name else {}


def shortlister_of(
    context: Context, models: Collection[str], evaluator: Callable[[Mapping[str, Expression]], Evaluator]
) -> Shortlister | None:
    """The first stage that the hyperparameters ask for. `evaluator` compiles some outputs."""
    if not (value := first_stage_value(context.algorithm, context.hyperparameters, models)):
        return None
    rules = [rule for rule in context.policy.rules if rule.precedes_shortlist]
    inputs = {name: expression for rule in rules for name, expression in rule.inputs.items()}
    return Shortlister(context.hyperparameters.first_stage.top, evaluator(value), rules, evaluator(inputs))
