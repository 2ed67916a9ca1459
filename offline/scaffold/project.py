"""The writing of a new algorithm's folder."""

import re
from pathlib import Path
from typing import Any

import jinja2
import msgspec

from rankstream.features.errors import RankstreamError
from rankstream.offline.data.files import DataError
from rankstream.offline.data.remote import Location, local_copy
from rankstream.offline.debugging.literals import Literals
from rankstream.offline.progress import Progress, no_progress
from rankstream.offline.scaffold.names import literal
from rankstream.offline.scaffold.proposal import Proposal
from rankstream.offline.scaffold.recommender import Recommender
from rankstream.offline.scaffold.structs import made_up
from rankstream.offline.scaffold.survey import survey
from rankstream.ranking.algorithms.loader import load_algorithm

_TEST = '''"""Run with pytest, in this folder."""

from pathlib import Path

from rankstream.testing import check_algorithm, feature_values

ALGORITHM = Path(__file__).with_name("algorithm.py")
REQUEST = {request}


def test_the_features_are_fit_to_serve():
    check_algorithm(ALGORITHM, [REQUEST])


def test_{feature}():
    assert feature_values(ALGORITHM, "{feature}", REQUEST) == {values}
'''


class Project(msgspec.Struct, frozen=True):
    """What `init` has written."""

    files: list[str]
    features: int
    notes: list[str]


def write_project(
    folder: Path, data: Location | None = None, *, force: bool = False, progress: Progress = no_progress
) -> Project:
    """Write an algorithm and its test: a starter, or one that is proposed from a data directory."""
    algorithm, test = folder / "algorithm.py", folder / "test_algorithm.py"
    if not force and (taken := next(filter(Path.exists, (algorithm, test)), None)):
        raise RankstreamError(f"{taken} is there already; choose another folder, or add --force")
    name = re.sub(r"[^\w.+-]+", "-", folder.resolve().name).lstrip(".+-")[:100] or "ranker"
    notes: list[str] = []
    if data is None:
        source = jinja2.Template(Path(__file__).with_name("starter.py.jinja").read_text()).render(name=name) + "\n"
        shared, action = {"clicked": ["b"]}, {"relevance": 0.5}
    else:
        with local_copy(data) as path:
            found = survey(path, progress)
        proposal = Recommender(found) if 2 * found.open_examples > found.examples else Proposal(found)
        if not proposal.has_features:
            raise DataError("there is nothing to make a feature of: no field varies, and the actions hardly repeat")
        source, notes, shared, action = (
            proposal.source(name),
            proposal.notes,
            made_up(found.shared),
            made_up(found.action),
        )
    folder.mkdir(parents=True, exist_ok=True)
    algorithm.write_text(source, encoding="utf-8")
    request = {"id": 1, "shared": shared, "actions": [action | {"id": "a"}, {"id": "b"}]}
    loaded = load_algorithm(algorithm)
    feature = loaded.features_on(loaded.hyperparameters())[0]
    values = Literals(loaded, [feature]).values(feature, request)
    test.write_text(_TEST.format(request=_formatted(request), feature=feature, values=values), encoding="utf-8")
    return Project([str(algorithm), str(test)], len(loaded.feature_names), notes)


def _formatted(request: dict[str, Any]) -> str:
    def spelt(value: Any) -> str:
        if isinstance(value, dict):
            return "{" + ", ".join(f"{literal(name)}: {spelt(item)}" for name, item in value.items()) + "}"
        if isinstance(value, list):
            return f"[{', '.join(map(spelt, value))}]"
        return literal(value) if isinstance(value, str) else repr(value)

    return "{\n" + "".join(f"    {literal(name)}: {spelt(value)},\n" for name, value in request.items()) + "}"
