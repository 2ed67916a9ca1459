"""An algorithm's settings: small JSON, fixed for a version, and stored in its packages."""

import json
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Annotated, Any

import msgspec

from rankstream.features.errors import RankstreamError, suggest
from rankstream.features.graph.durations import parse_duration
from rankstream.models.errors import PackageError
from rankstream.models.packages.manifest import Manifest
from rankstream.ranking.slate.exploration import Exploration
from rankstream.ranking.slate.rules import DeclaredRule

MAIN_MODEL = "main"


class FirstStage(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The settings of a first stage, which chooses the `top` actions for the models to score."""

    score: str | None = None
    """A cheap model or value, which chooses the actions that the others score."""
    top: Annotated[int, msgspec.Meta(ge=1)] = 100


class SampleWeights(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The settings by which some examples, and some positions, count for more in training."""

    half_life: str | None = None
    """The age at which an example counts for half as much as the latest one, such as `14d`."""
    position_bias: bool | tuple[Annotated[float, msgspec.Meta(gt=0, le=1)], ...] = False
    """The chance that each position is looked at, or true to estimate that from the log's exploration or swaps."""

    def __post_init__(self) -> None:
        if self.half_life is not None and not parse_duration(self.half_life):
            raise ValueError("a half_life must be above 0")


class Hyperparameters(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The settings of an algorithm."""

    model: dict[str, Any] = {}
    """The tree library's own parameters."""
    models: dict[str, Any] = {}
    """The same for one of several models, each as `MODEL.PARAMETER`."""
    score: str | dict[str, float] | None = None
    first_stage: FirstStage = FirstStage()
    features: dict[str, bool] = {}
    """Patterns that switch features on and off. The last one that matches wins."""
    memoize: dict[str, bool] = {}
    """The same, for the caches of plain functions."""
    parallel: bool = True
    """Whether to use several processes and threads. A debugger or a profiler needs it off."""
    validation: Annotated[float, msgspec.Meta(ge=0, lt=1)] = 0.15
    """The latest share of the examples, held out for early stopping."""
    sample_weights: SampleWeights = SampleWeights()
    policies: tuple[DeclaredRule, ...] = ()
    """Rules, which follow those in the algorithm's code."""
    exploration: Exploration = Exploration()
    values: dict[str, Any] = {}
    """The hyperparameters that the feature graph declares."""

    @staticmethod
    def of(manifest: Manifest) -> "Hyperparameters":
        """The settings that a package was built with. It raises `PackageError` if they are invalid."""
        try:
            return msgspec.convert(manifest.hyperparameters, Hyperparameters)
        except msgspec.ValidationError as error:
            raise PackageError(f"its hyperparameters are invalid: {error}") from None

    def override(self, changes: Mapping[str, Any]) -> "Hyperparameters":
        """A copy with these changes. Keys are dotted (`model.depth`) or nested, and a graph's own go by their names."""
        merged = msgspec.to_builtins(self)
        for key, value in changes.items():
            section, _, name = key.partition(".")
            if key in self.values:
                _check_like_default(key, value, self.values[key])
                merged["values"][key] = value
            elif section in (
                "model",
                "models",
                "first_stage",
                "features",
                "memoize",
                "exploration",
                "sample_weights",
            ) and (name or isinstance(value, Mapping)):
                for entry, setting in ({name: value} if name else value).items():
                    merged[section].pop(entry, None)  # So that it counts as the last pattern.
                    merged[section][entry] = setting
            elif key in ("parallel", "validation", "policies", "score"):
                merged[key] = value
            else:
                known = ["model.NAME", "features.PATTERN", "memoize.PATTERN", "parallel", "validation"]
                known += ["models.MODEL.NAME", "score", "first_stage.score", "first_stage.top"]
                known += ["sample_weights.half_life", "sample_weights.position_bias"]
                known += ["policies", "exploration.policy", "exploration.epsilon", "exploration.temperature"]
                raise RankstreamError(f"unknown hyperparameter {key!r}; {suggest(key, [*known, *self.values])}")
        try:
            return msgspec.json.decode(
                json.dumps(merged, allow_nan=False, default=msgspec.to_builtins), type=Hyperparameters
            )
        except (TypeError, ValueError, msgspec.ValidationError) as error:
            raise RankstreamError(f"invalid hyperparameters: {error}") from None

    def adjusted(self, changes: Mapping[str, Any]) -> "Hyperparameters":
        """A copy with changes that need no training. It refuses any other."""
        for key in changes:
            if key.partition(".")[0] not in ("policies", "exploration", "score", "first_stage", "memoize"):
                raise RankstreamError(
                    f"{key} takes training; policies, exploration, score, first_stage and memoize do not"
                )
        return self.override(changes)

    def as_changes(self) -> dict[str, Any]:
        """What `override` needs to arrive at these."""
        changes: dict[str, Any] = msgspec.to_builtins(self)
        return changes.pop("values") | changes  # type: ignore[no-any-return]


def _check_like_default(name: str, value: Any, default: Any) -> None:
    kinds = [
        float if type(given) is int else list if type(given) is tuple else type(given) for given in (value, default)
    ]
    if value is not None and default is not None and kinds[0] is not kinds[1]:
        raise RankstreamError(f"hyperparameter {name!r} is {value!r}, but should be like its default, {default!r}")


def parse_assignments(assignments: Iterable[str]) -> dict[str, Any]:
    """The changes that some `KEY=VALUE` pairs ask for."""
    changes: dict[str, Any] = {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not equals:
            raise RankstreamError(f"{assignment!r} should be KEY=VALUE, such as model.depth=4")
        changes.pop(key, None)
        changes[key] = parse_value(text)
    return changes


def parse_value(text: str) -> Any:
    """A value from the command line, which is JSON where it can be and text otherwise."""
    try:
        return json.loads(text.lower() if text in ("True", "False") else text)
    except ValueError:
        return text


def switches(patterns: Mapping[str, bool], names: Iterable[str]) -> dict[str, bool]:
    """The setting of each name that some pattern matches."""
    return {name: on for name in names for pattern, on in patterns.items() if fnmatchcase(name, pattern)}


def check_patterns(section: str, patterns: Iterable[str], names: list[str]) -> None:
    """Refuse a pattern that matches none of the names."""
    for pattern in patterns:
        if not switches({pattern: True}, names):
            raise RankstreamError(f"hyperparameter {section}.{pattern} matches nothing; {suggest(pattern, names)}")
