"""A package's golden requests are nobody's, and still notice changed code."""

import datetime
import random
import uuid

import msgpack
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankstream import Action, PackageError, Ranker, Struct, pack, train
from rankstream.features.columns.types import data_type
from rankstream.models.packages.package import Package
from rankstream.offline.training.recombination import Likeness, Recombiner
from rankstream.ranking.algorithms.loader import load_algorithm
from tests.support import toy

SOURCE = """
from datetime import date
from uuid import UUID

from rankstream import Action, Algorithm, CatBoost, Count, FeatureGraph, Struct
from rankstream.features import length, match_count, tokens


class Visit(Struct, frozen=True):
    user: str
    born: str
    token: UUID
    query: str
    latitude: float
    clicked: tuple[str, ...]


graph = FeatureGraph(shared=Visit, action=Action)
items, users = graph.table("items", brand=str, price=float), graph.table("users", budget=float)
item = items[graph.action.id]
graph.numerical("brand_clicks", match_count(item["brand"], items[graph.shared.clicked]["brand"]))
graph.numerical("words", length(tokens(graph.shared.query)))
graph.numerical("latitude", graph.shared.latitude)
graph.numerical("token", graph.numerical(graph.shared.token, name="variant")(lambda token: token.int % 2))
graph.numerical("seen", graph.counter("seen", key="user", window="1h", n=Count("click"))[graph.shared.user]["n"])


@graph.numerical(item["price"], users[graph.shared.user]["budget"])
def spare(price, budget):
    return None if None in (price, budget) else budget - price


@graph.numerical(graph.shared.born)
def year(born):
    return date.fromisoformat(born).year


algorithm = Algorithm("people", version="1", features=graph, model=CatBoost("RMSE", iterations=5))
"""


def visit(number):
    generator = random.Random(number)
    return {
        "user": f"person-{number % 20:03}",
        "born": f"19{generator.randrange(50, 99)}-0{generator.randrange(1, 10)}-{generator.randrange(10, 29)}",
        "token": str(uuid.UUID(int=generator.getrandbits(128))),
        "query": f"shoes for {''.join(generator.choices('abcdefghijklmnop', k=9))}",
        "latitude": generator.uniform(40, 60),
        "clicked": [f"i{item}" for item in generator.sample(range(toy.ITEMS), 6)],
    }


@pytest.fixture(scope="module")
def people(tmp_path_factory):
    folder = tmp_path_factory.mktemp("people")
    toy.write_data(folder, (toy.example(number) | {"shared": visit(number)} for number in range(200)))
    (folder / "tables/users.csv").write_text("id,budget\n" + "".join(f"person-{n:03},{50 + n}\n" for n in range(20)))
    (folder / "algorithm.py").write_text(SOURCE)
    train(folder / "algorithm.py", folder, folder / "p.zip")
    return folder


def test_no_golden_holds_a_real_user_s_id_text_number_or_history(people, tmp_path):
    tables = {"items": toy.write_items(tmp_path / "items.csv", 1)}
    algorithm, trained = load_algorithm(people / "algorithm.py"), Package(people / "p.zip")
    for package in (trained, pack(algorithm, trained, tmp_path / "q.zip", tables=tables)):
        content = package.read("goldens.msgpack")
        made_up = [golden["inputs"]["shared"] for golden in msgpack.unpackb(content)]
        assert len(made_up) >= 16
        for real in map(visit, range(200)):
            assert not [text for text in (real["user"], real["token"], real["query"][-9:]) if text.encode() in content]
            assert not [name for shared in made_up for name in ("latitude", "clicked") if shared[name] == real[name]]


@pytest.mark.parametrize(
    ("old", "new", "feature"),
    [("budget - price", "budget + price", "spare"), (".year", ".month", "year"), ('"1h"', '"2h"', "seen")],
)
def test_they_notice_a_change_to_what_reads_a_user_s_row_field_or_counter(people, tmp_path, old, new, feature):
    (tmp_path / "changed.py").write_text(SOURCE.replace(old, new))
    with pytest.raises(PackageError, match=f"for '{feature}'"):
        Ranker(tmp_path / "changed.py", people / "p.zip")


def test_a_made_up_user_has_no_row_when_serving(people):
    goldens = msgpack.unpackb(Package(people / "p.zip").read("goldens.msgpack"))
    ((_, user, _), *_), ranker = goldens[0]["rows"], Ranker(people / "algorithm.py", people / "p.zip", data=people)
    assert ranker.audit({"id": 1, "shared": visit(0) | {"user": user}, "actions": [{"id": "i1"}]}).features[
        "spare"
    ] == [None]


class Shared(Struct, frozen=True):
    userId: int
    email: str


@given(st.integers(0, 2**63 - 2), st.emails(), st.sampled_from(Likeness))
def test_a_request_never_keeps_its_person_however_often_they_come(user, email, likeness):
    sample = [{"shared": {"userId": user, "email": email}, "action": [{"id": 1}]} for _ in range(5)]
    types = {"shared": data_type(Shared), "action": data_type(tuple[dict, ...])}
    made = Recombiner(sample, types, ()).like(sample[0], likeness)["shared"]
    assert all(made[name] != value for name, value in sample[0]["shared"].items())


@pytest.mark.parametrize("fields", [("name",), ("name", "born", "income")])
def test_what_a_returning_person_always_sends_is_not_common(fields):
    """With one field, the log must say who sent it. Several fields give each other away."""

    class Person(Struct):
        name: str = ""
        born: datetime.date | None = None
        income: int = 0

    people = [
        {"name": f"q{letter}z", "born": f"1970-01-{n + 10}", "income": n**3} for n, letter in enumerate("abcdefghij")
    ]
    sample = [{"shared": {name: people[n % 10][name] for name in fields}, "action": [{"id": "a"}]} for n in range(100)]
    users = [n % 10 for n in range(100)] if len(fields) == 1 else ()
    recombiner = Recombiner(sample, {"shared": data_type(Person), "action": data_type(tuple[Action, ...])}, (), users)
    made = [recombiner.like(inputs, Likeness.LOW)["shared"] for inputs in sample]
    assert not {one["name"] for one in made} & {one["name"] for one in people}
    assert sum(one.get("born") in {own["born"] for own in people} for one in made) < 5
