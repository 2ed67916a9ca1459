"""The plans and the tables that an algorithm's package must provide for."""

from rankstream.features.compiler.outputs import Output
from rankstream.features.compiler.plan import Plan
from rankstream.features.compiler.planner import candidate_outputs, compile_plan, key_outputs
from rankstream.features.counting import CountedTable
from rankstream.features.graph.nodes import Expression
from rankstream.features.graph.tables import LogTable, SourceTable
from rankstream.offline.materialize.chunks import training_program
from rankstream.ranking.algorithms.algorithm import Algorithm
from rankstream.ranking.algorithms.blend import blend_of
from rankstream.ranking.algorithms.hyperparameters import Hyperparameters
from rankstream.ranking.pipeline.program import first_stage_score, score_terms


def whole_plan(
    algorithm: Algorithm, hyperparameters: Hyperparameters, with_rules: bool = True, with_sources: bool = True
) -> Plan:
    """All that the package must hold tables for: the features that are on, the score, the rules and the sources."""
    models = algorithm.models(hyperparameters)
    outputs = score_terms(algorithm, [*models, *blend_of(hyperparameters, models)], models)
    outputs |= first_stage_score(algorithm, hyperparameters, models)
    if with_rules:
        outputs |= algorithm.policy(hyperparameters).inputs
    if with_sources:
        outputs |= candidate_outputs(algorithm.graph)
    return training_program(algorithm, hyperparameters, algorithm.features_on(hyperparameters), outputs).plan


def tables_learnt_from(algorithm: Algorithm, hyperparameters: Hyperparameters) -> set[str]:
    """The tables whose rows training needs. Rules matter to it only where they come before a first stage."""
    plan = whole_plan(
        algorithm, hyperparameters, with_rules=bool(hyperparameters.first_stage.score), with_sources=False
    )
    return {*plan.tables, *counted_key_plan(algorithm, hyperparameters).tables}


def counted_tables(algorithm: Algorithm, hyperparameters: Hyperparameters) -> list[CountedTable]:
    """The log tables and the counters that the algorithm reads."""
    plan = whole_plan(algorithm, hyperparameters)
    return [*(table for table in plan.tables.values() if isinstance(table, LogTable)), *plan.counter_tables]


def counted_keys(algorithm: Algorithm, hyperparameters: Hyperparameters) -> dict[Output, Expression]:
    """The outputs for the keys of its log tables and counters."""
    return key_outputs(counted_tables(algorithm, hyperparameters))


def counted_key_plan(algorithm: Algorithm, hyperparameters: Hyperparameters) -> Plan:
    """The plan of those keys alone."""
    return compile_plan(algorithm.graph, (), extra=counted_keys(algorithm, hyperparameters))


def source_tables(algorithm: Algorithm, hyperparameters: Hyperparameters) -> list[SourceTable]:
    """The tables that training learns for the sources of candidates."""
    return [table for table in whole_plan(algorithm, hyperparameters).tables.values() if isinstance(table, SourceTable)]


def source_keys(algorithm: Algorithm, hyperparameters: Hyperparameters) -> dict[Output, Expression]:
    """The outputs for the keys of those tables."""
    return key_outputs(source_tables(algorithm, hyperparameters))
