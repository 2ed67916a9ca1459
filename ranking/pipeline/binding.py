"""The binding of a program to its tables and its models, which gives what the pipeline runs.

Serving, training, the goldens, the page and the test kit differ only in what they bind.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

from rankstream.features.columns.frame import Constants
from rankstream.features.compiler.plan import Plan
from rankstream.features.runtime.counters import Counters
from rankstream.features.runtime.evaluator import Evaluator, Score, no_score
from rankstream.features.runtime.row_cache import RowCache
from rankstream.features.runtime.sources import Sources, from_source
from rankstream.models.backends.scorer import Scorer
from rankstream.models.packages.manifest import Manifest, blob_member
from rankstream.models.packages.reader import PackagedTables, PackageReader
from rankstream.ranking.algorithms.algorithm import Algorithm
from rankstream.ranking.algorithms.hyperparameters import Hyperparameters
from rankstream.ranking.pipeline.program import Program, compile_fallback, compile_program


@dataclass(frozen=True, eq=False)
class Parameters:
    """What a program needs beside rows: its constants and its models, which in serving are a package's."""

    constants: Constants
    score: Score = no_score
    """The function that gives the score of a model that a feature reads."""
    models: Mapping[str, Scorer] = field(default_factory=dict)
    package: PackageReader | None = None
    package_id: str | None = None

    @property
    def required_package(self) -> PackageReader:
        """The package of parameters that have one."""
        assert self.package
        return self.package

    @property
    def manifest(self) -> Manifest:
        """The manifest of that package."""
        return self.required_package.manifest


class BoundProgram:
    """A program with its sources and its parameters, and an evaluator of each of its plans. Only caches ever change."""

    def __init__(self, program: Program, sources: Sources, parameters: Parameters) -> None:
        self.program, self.sources, self.parameters = program, sources, parameters
        self.algorithm = program.algorithm
        self._evaluators: dict[Plan, Evaluator] = {}
        self.evaluator = self.evaluator_of(program.plan)
        """The evaluator of the features, and of the values that the score and the rules read."""
        live_names = (table.name for table in program.algorithm.live_tables)
        self.filled_tables = set(filter(parameters.manifest.expects_rows, live_names)) if parameters.package else set()
        """The live tables that had rows in training."""

    def evaluator_of(self, plan: Plan) -> Evaluator:
        """The evaluator of one of the program's plans."""
        if plan not in self._evaluators:
            self._evaluators[plan] = Evaluator(plan, self.parameters.constants, self.parameters.score)
        return self._evaluators[plan]


def bind(program: Program, sources: Sources, parameters: Parameters) -> BoundProgram:
    """A program that can run. A counter that has no source has had no event."""
    return BoundProgram(program, from_source(Counters(), program.algorithm.counter_tables) | dict(sources), parameters)


def rebind(bound: BoundProgram, sources: Sources) -> BoundProgram:
    """The same program and parameters, with other sources for some tables."""
    return bind(bound.program, {**bound.sources, **sources}, bound.parameters)


def load_package(
    algorithm: Algorithm,
    package: PackageReader,
    live: Sources | None = None,
    *,
    cache: RowCache | None = None,
    hyperparameters: Hyperparameters | None = None,
    compiled: bool = True,
) -> BoundProgram:
    """An algorithm, bound to a package and to `live` data. It raises `PackageError` if the package does not fit.

    `hyperparameters` replace the package's rules, exploration and score. Unless it is `compiled`, the models' own
    libraries score. It does not replay the goldens.
    """
    settings = hyperparameters or Hyperparameters.of(package.manifest)
    program = compile_program(algorithm, settings, package.manifest)
    parameters = _parameters_of(package, program, compiled)
    scores = [term.model for term in program.terms if term.model] + [op for plan in program.plans for op in plan.scores]
    for op in scores:
        parameters.models[op.model].column(op.class_name)  # It refuses a class that the model lacks.
    packaged = PackagedTables(package, program.packaged_columns, cache)
    return bind(program, packaged.as_sources() | dict(live or {}), parameters)


def without_package(
    algorithm: Algorithm, hyperparameters: Hyperparameters | None = None, live: Sources | None = None
) -> BoundProgram:
    """An algorithm that has no package, and so no model, blob or packaged table."""
    settings = hyperparameters or algorithm.hyperparameters()
    program = compile_fallback(algorithm, settings)
    packaged = PackagedTables(None, program.packaged_columns)
    return bind(program, packaged.as_sources() | dict(live or {}), Parameters(Constants(settings.values)))


def crash_safe(algorithm: Algorithm, package_id: str | None, hyperparameters: Hyperparameters | None) -> BoundProgram:
    """An algorithm that answers for a package with none of the user's code, for requests that crashed a process."""
    settings = hyperparameters or algorithm.hyperparameters()
    program = compile_fallback(algorithm, settings, is_crash_safe=True)
    return bind(program, {}, Parameters(Constants(settings.values), package_id=package_id))


def _parameters_of(package: PackageReader, program: Program, compiled: bool) -> Parameters:
    manifest, settings = package.manifest, program.settings
    declared = {name: resolved.model.scorer for name, resolved in program.algorithm.models(settings).items()}
    models = {
        name: Scorer(name, info, package.read, declared.get(name), compiled) for name, info in manifest.models.items()
    }
    return Parameters(
        Constants(settings.values, lambda name: package.read(blob_member(name)), revision=manifest.revision),
        score=lambda op, batch: models[op.model].score(batch, op.class_name),
        models=models,
        package=package,
        package_id=package.id,
    )
