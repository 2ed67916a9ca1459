"""A program: all that the pipeline computes for one algorithm under some settings, with every type settled."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import NamedTuple

from rankstream.features.columns.types import DataType, nested_types
from rankstream.features.compiler.outputs import (
    Excluded,
    FirstStageScore,
    FoundBy,
    KeyPart,
    Output,
    OutputName,
    ScoreTerm,
)
from rankstream.features.compiler.plan import Plan
from rankstream.features.compiler.planner import candidate_outputs, compile_plan
from rankstream.features.graph.candidates import Candidates
from rankstream.features.graph.counters import ACTION_KEY, CounterTable
from rankstream.features.graph.feature_graph import FeatureGraph
from rankstream.features.graph.functions import Call
from rankstream.features.graph.nodes import Expression, Op, RequestWide
from rankstream.features.graph.sources import Blob, ModelScore
from rankstream.features.graph.tables import Lookup, Table
from rankstream.models.errors import PackageError
from rankstream.models.packages.manifest import Manifest
from rankstream.ranking.algorithms.algorithm import Algorithm
from rankstream.ranking.algorithms.blend import blend_of, model_term, score_expression
from rankstream.ranking.algorithms.hyperparameters import Hyperparameters
from rankstream.ranking.formats.request_decoder import RequestDecoder
from rankstream.ranking.messages.requests import AnyRequest, Request
from rankstream.ranking.pipeline.compatibility import check_package, lacking
from rankstream.ranking.slate.policy import BoundRule, Policy
from rankstream.ranking.slate.rules import Adjust, Filter

ModelFeatures = Mapping[str, Sequence[str]]
"""The names of each model's features, by the model's name."""
_Outputs = Mapping[Output, Expression]
_Planner = Callable[[Iterable[str], _Outputs], Plan]
"""A function that compiles some features and some other outputs."""


class Term(NamedTuple):
    """One part of the weighted sum that actions are ranked by."""

    name: str
    weight: float
    model: ModelScore | None
    """The model that gives it. Without one, it is the plan's `ScoreTerm` of this name."""


class FirstStagePlans(NamedTuple):
    """A first stage: a cheap score that chooses `size` actions, and the rules that it heeds, with their values."""

    size: int
    scores: Plan
    rules: Sequence[BoundRule]
    rule_values: Plan


class CandidatePlans(NamedTuple):
    """The plans that find a request's candidates."""

    declared: Candidates
    sources: Plan
    """The plan of all the sources, and of what is excluded."""
    each_source: Sequence[Plan]
    """The same for each source alone, so that a degraded response can do without those that fail."""
    filters: Sequence[BoundRule]
    """The filters that can judge an action by itself."""
    filter_values: Plan


@dataclass(frozen=True, eq=False)
class Program:
    """The plans of one algorithm. It holds no data: `bind` joins it with the sources of its tables and its models."""

    algorithm: Algorithm
    settings: Hyperparameters
    decoder: RequestDecoder[AnyRequest]
    policy: Policy
    plan: Plan
    """The plan of the features, and of the values that the score and the rules read."""
    first_stage: FirstStagePlans | None = None
    terms: Sequence[Term] = ()
    """The parts of the score. There are none if the models only predict."""
    formula_features: tuple[str, ...] = ()
    """The features that only a formula of the score reads, and no model."""
    model_plans: Mapping[str, Plan] = field(default_factory=dict)
    """The plan of each model's features alone."""
    fallback_rules: Sequence[BoundRule] = ()
    """The rules whose values a degraded response can compute."""
    key_plans: Sequence[Plan] = ()
    """The plans of the keys that counters take from a request: those that need no table, and the others."""
    candidates: CandidatePlans | None = None

    @cached_property
    def slate_rules(self) -> Sequence[BoundRule]:
        """The rules for `slate`. A filter that a first stage has heeded is done if fewer actions could change it."""
        heeded = {rule.title for rule in self.first_stage.rules} if self.first_stage else set()

        def is_done(rule: BoundRule) -> bool:
            return rule.title in heeded and isinstance(rule.rule, Filter) and rule.plan.has(RequestWide)

        return [rule for rule in self.policy.rules if not is_done(rule)]

    @cached_property
    def key_steps(self) -> Mapping[OutputName, int]:
        """The step of `plan` that gives an output of the `key_plans`, where it has one."""
        return {key: step_id for plan in self.key_plans for key, step_id in plan.outputs_within(self.plan).items()}

    @property
    def plans(self) -> list[Plan]:
        """Every plan that it may run."""
        of_first_stage = (self.first_stage.scores, self.first_stage.rule_values) if self.first_stage else ()
        of_rules = (rule.plan for rule in self.fallback_rules)
        of_candidates = (self.candidates.sources, self.candidates.filter_values) if self.candidates else ()
        return [self.plan, *self.model_plans.values(), *of_first_stage, *self.key_plans, *of_rules, *of_candidates]

    @property
    def tables_read(self) -> list[Table]:
        """The packaged and the live tables that it reads."""
        return list({name: table for plan in self.plans for name, table in plan.tables.items()}.values())

    @property
    def counters_read(self) -> list[CounterTable]:
        """The counters that it reads."""
        return list(dict.fromkeys(table for plan in self.plans for table in plan.counter_tables))

    @property
    def packaged_columns(self) -> dict[str, dict[str, DataType]]:
        """The columns that it reads of each table that is not live."""
        columns: dict[str, dict[str, DataType]] = defaultdict(dict)
        for plan in self.plans:
            for table, of_table in plan.packaged_columns.items():
                columns[table] |= of_table
        return {table: dict(sorted(of_table.items())) for table, of_table in columns.items()}


def compile_program(
    algorithm: Algorithm, settings: Hyperparameters, manifest: Manifest, *, with_every_model: bool = False
) -> Program:
    """The program that ranks with a package. It raises `PackageError` if the package does not fit the code.

    It computes only the features that the score needs, unless it is `with_every_model`.
    """
    models = check_package(algorithm, manifest)
    plan_of = _planner(algorithm, settings, models)
    policy, terms = algorithm.policy(settings), _terms(settings, manifest)
    term_values = score_terms(algorithm, [term.name for term in terms if not term.model], models)
    ranking_models = [term.model.model for term in terms if term.model]

    formulas = plan_of((), term_values)
    in_formulas = [d.name for d in algorithm.graph.definitions if d.is_feature and d.expression in formulas.step_ids]
    of_ranking_models = _features_of(models, [*formulas.models, *ranking_models])
    computed = _features_of(models, models if with_every_model or not terms else ranking_models)
    program = Program(
        algorithm,
        settings,
        _decoder(algorithm.graph),
        policy,
        plan_of(dict.fromkeys([*computed, *in_formulas]), {**term_values, **policy.inputs}),
        first_stage=_first_stage(algorithm, settings, policy, models, plan_of),
        terms=terms,
        formula_features=tuple(name for name in in_formulas if name not in of_ranking_models),
        model_plans={model: plan_of(features, {}) for model, features in models.items()},
        fallback_rules=_scoreless_rules(policy),
        key_plans=_key_plans(algorithm, lambda plan: not lacking(plan, manifest)),
        candidates=_candidate_plans(algorithm, policy.rules, plan_of),
    )
    for plan in program.plans:
        lack = lacking(plan, manifest)
        if lack:
            raise PackageError(
                f"a rule, a source or the score reads {lack}, which the package lacks; `rankstream pack` can add it"
            )
    return program


def compile_features(
    algorithm: Algorithm,
    settings: Hyperparameters,
    features: Iterable[str],
    outputs: _Outputs | None = None,
    *,
    models: ModelFeatures | None = None,
    volatile: Collection[str] = (),
    with_first_stage: bool = False,
    with_sources: bool = False,
) -> Program:
    """A program that stops at some features and outputs. The rows of `volatile` tables differ between requests."""
    plan_of, policy = _planner(algorithm, settings, models, volatile), algorithm.policy(settings)
    first_stage = _first_stage(algorithm, settings, policy, models or {}, plan_of) if with_first_stage else None
    candidates = _candidate_plans(algorithm, (), plan_of) if with_sources else None
    plan = plan_of(features, outputs or {})
    return Program(algorithm, settings, _decoder(algorithm.graph), policy, plan, first_stage, candidates=candidates)


def compile_fallback(algorithm: Algorithm, settings: Hyperparameters, *, is_crash_safe: bool = False) -> Program:
    """The program that has no package, and so only gives degraded responses.

    One that `is_crash_safe` runs none of the user's code and reads no table, for requests that have crashed a process.
    """
    policy, unsafe_ops = algorithm.policy(settings), _unsafe_ops(algorithm.graph) if is_crash_safe else ()

    def is_safe(rule: BoundRule) -> bool:
        return not (rule.plan.has(*unsafe_ops) or (is_crash_safe and isinstance(rule.rule, Adjust)))

    return Program(
        algorithm,
        settings,
        _decoder(algorithm.graph, is_crash_safe),
        policy,
        algorithm.plan((), settings),
        fallback_rules=list(filter(is_safe, _scoreless_rules(policy))),
        key_plans=_key_plans(
            algorithm, lambda plan: not (plan.packaged_columns or plan.blobs or plan.has(*unsafe_ops))
        ),
        candidates=None
        if is_crash_safe
        else _candidate_plans(algorithm, policy.rules, _planner(algorithm, settings, None)),
    )


def score_terms(algorithm: Algorithm, names: Iterable[str], models: Collection[str]) -> dict[Output, Expression]:
    """The plan's outputs for some terms of the score."""
    return {ScoreTerm(name): score_expression(algorithm.graph, name, models) for name in names}


def first_stage_score(
    algorithm: Algorithm, settings: Hyperparameters, models: Collection[str]
) -> dict[Output, Expression]:
    """The plan's output for the score of the first stage, if there is one."""
    name = settings.first_stage.score
    return {FirstStageScore(): score_expression(algorithm.graph, name, models)} if name else {}


def _planner(
    algorithm: Algorithm, settings: Hyperparameters, models: ModelFeatures | None, volatile: Collection[str] = ()
) -> _Planner:
    return lambda features, outputs: algorithm.plan(features, settings, volatile, outputs, models)


@lru_cache(64)
def _decoder(graph: FeatureGraph, is_mirrored: bool = False) -> RequestDecoder[AnyRequest]:
    """One decoder serves all of a graph's packages, since msgspec keeps what it has learnt of each new type."""
    return RequestDecoder(Request, graph, mirrored=is_mirrored)


def _features_of(models: ModelFeatures, names: Iterable[str]) -> list[str]:
    return [feature for name in names for feature in models[name]]


def _terms(settings: Hyperparameters, manifest: Manifest) -> list[Term]:
    """A model of many classes only predicts, unless the score names one of them."""
    weights = blend_of(settings, manifest.models)
    if not settings.score and any(len(manifest.models[name].classes or ()) > 2 for name in weights):
        return []
    return [Term(name, weight, model_term(name, manifest.models)) for name, weight in weights.items()]


def _first_stage(
    algorithm: Algorithm, settings: Hyperparameters, policy: Policy, models: Collection[str], plan_of: _Planner
) -> FirstStagePlans | None:
    score = first_stage_score(algorithm, settings, models)
    if not score:
        return None
    rules = [rule for rule in policy.rules if rule.precedes_shortlist]
    rule_values = {name: expression for rule in rules for name, expression in rule.inputs.items()}
    return FirstStagePlans(settings.first_stage.top, plan_of((), score), rules, plan_of((), rule_values))


def _candidate_plans(algorithm: Algorithm, rules: Sequence[BoundRule], plan_of: _Planner) -> CandidatePlans | None:
    declared, outputs = algorithm.graph.declared_candidates, candidate_outputs(algorithm.graph)
    if declared is None:
        return None
    excluded: _Outputs = {output: node for output, node in outputs.items() if isinstance(output, Excluded)}
    each_source = [plan_of((), {FoundBy(name): source.found, **excluded}) for name, source in declared.sources.items()]
    filters = [rule for rule in rules if isinstance(rule.rule, Filter) and not rule.plan.has(ModelScore, RequestWide)]
    filter_values = {name: expression for rule in filters for name, expression in rule.inputs.items()}
    return CandidatePlans(declared, plan_of((), outputs), each_source, filters, plan_of((), filter_values))


def _scoreless_rules(policy: Policy) -> list[BoundRule]:
    return [rule for rule in policy.rules if not rule.plan.has(ModelScore)]


def _key_plans(algorithm: Algorithm, can_compute: Callable[[Plan], bool]) -> list[Plan]:
    """The keys that need a table have a plan of their own, so that an outage does not cost the others."""
    groups: dict[bool, dict[Output, Expression]] = defaultdict(dict)
    for table in algorithm.counter_tables:
        for part, node in table.key_nodes.items():
            outputs: dict[Output, Expression] = {KeyPart(table.name, part): node}
            plan = compile_plan(algorithm.graph, (), extra=outputs)
            if part != ACTION_KEY and can_compute(plan):
                groups[plan.has(Lookup)] |= outputs
    return [compile_plan(algorithm.graph, (), extra=outputs) for outputs in groups.values()]


def _unsafe_ops(graph: FeatureGraph) -> tuple[type, ...]:
    """A type's `__post_init__` may set the fields that a rule reads, and its mirror does not run that."""
    roots = filter(None, (graph.shared_type, graph.action_type, graph.slot_type))
    classes = (getattr(info, "cls", None) for root in roots for _, info in nested_types(root))
    return (Op,) if any(hasattr(cls, "__post_init__") for cls in classes) else (Call, Blob, Lookup, ModelScore)
