"""What packing must know of the packages of release 0.1.0."""

from collections.abc import Sequence
from contextlib import suppress

from rankstream.models.errors import PackageError
from rankstream.offline.training.golden_requests import from_goldens
from rankstream.ranking.goldens.records import Golden
from rankstream.ranking.pipeline.binding import BoundProgram


def former_model_copy(model: str) -> str:
    """The member in which that release kept a second copy of a CatBoost model."""
    return f"models/{model}.flat.cbm"


def recomputed_goldens(bound: BoundProgram, earlier: Sequence[Golden]) -> list[Golden]:
    """The result of `from_goldens`. That release's goldens record no rules, and may lack the fields that those read."""
    try:
        return from_goldens(bound, earlier, with_rules=True)
    except PackageError:
        if earlier[0].rules is None and bound.algorithm.rules:
            with suppress(PackageError):
                return from_goldens(bound, earlier, with_rules=False)
        raise
