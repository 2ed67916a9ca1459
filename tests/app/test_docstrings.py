"""Every public name has a docstring, and the examples in the public API's run."""

import doctest
import importlib
import inspect
import json
import pkgutil

import pytest

import rankstream
from rankstream import candidates, features, policies, testing
from tests.support import toy

ALGORITHM = """
from rankstream import Action, Algorithm, CatBoost, FeatureGraph


class Sku(Action, frozen=True):
    relevance: float | None = None


graph = FeatureGraph(action=Sku)
graph.numerical("relevance", graph.action.relevance)
algorithm = Algorithm("shop", version="1", features=graph, model=CatBoost(iterations=5))
"""
PUBLIC = {
    name: getattr(module, name)
    for module in (rankstream, features, candidates, policies, testing)
    for name in module.__all__
}
CLIENTS = ["Client", "AsyncClient", "retrain"]
EXEMPT = {*CLIENTS, "Struct", "Floats", *(name for name in PUBLIC if name.endswith("Error"))}
EXEMPT |= {"InvalidMessage", "Unavailable"}


def undocumented(module):
    if not module.__doc__:
        yield module.__name__
    for name, member in vars(module).items():
        is_defined_here = getattr(member, "__module__", None) == module.__name__ and not name.startswith("_")
        if is_defined_here and getattr(member, "__name__", None) == name:
            if not member.__doc__:
                yield f"{module.__name__}.{name}"
            for inner, method in vars(member).items() if inspect.isclass(member) else ():
                is_method = inspect.isfunction(method) or isinstance(method, property | staticmethod)
                if is_method and not inner.startswith("_") and not inspect.getdoc(getattr(member, inner)):
                    yield f"{module.__name__}.{name}.{inner}"


def test_every_public_module_class_function_and_method_has_a_docstring():
    names = (found.name for found in pkgutil.walk_packages(rankstream.__path__, "rankstream."))
    modules = (importlib.import_module(name) for name in names if ".demo.shop" not in name and "__main__" not in name)
    assert [name for module in modules for name in undocumented(module)] == []


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    """The files that the examples speak of."""
    folder = tmp_path_factory.mktemp("examples")
    actions = [{"id": "a", "relevance": 0.1}, {"id": "b", "relevance": 0.9}]
    clicks = ([{"action": "b" if number % 4 else "a", "event": "click"}] for number in range(200))
    toy.write_data(folder / "data", [{"id": n, "actions": actions, "outcomes": x} for n, x in enumerate(clicks)])
    shown = ([{"id": "ab"[number % 2], "probability": 0.5}] for number in range(800))
    clicked = [{"action": "b", "event": "click"}]
    explored = [{"id": n, "actions": actions, "ranking": first, "outcomes": clicked} for n, first in enumerate(shown)]
    toy.write_data(folder / "explored", explored)
    examples = map(json.loads, (folder / "data/examples.jsonl").read_text().splitlines())
    toy.write_data(folder / "timed", [one | {"timestamp": toy.START_MS + one["id"]} for one in examples])
    (folder / "algorithm.py").write_text(ALGORITHM)
    rankstream.train(folder / "algorithm.py", folder / "data", folder / "shop.zip")
    return folder


def run_examples(subject, names):
    test = doctest.DocTestParser().get_doctest(subject.__doc__, names, subject.__name__, None, None)
    failed, attempted = doctest.DocTestRunner().run(test, clear_globs=False)
    assert attempted
    assert not failed
    return test.globs


@pytest.mark.parametrize("name", sorted(PUBLIC.keys() - EXEMPT))
def test_the_examples_run(name, shop, monkeypatch):
    monkeypatch.chdir(shop)
    monkeypatch.setenv(testing.UPDATE_VARIABLE, "1")
    home = next((module for module in (policies, candidates) if name in module.__all__), features)
    run_examples(PUBLIC[name], run_examples(home, PUBLIC))


def test_the_clients_examples_run(shop, cluster, monkeypatch):
    cluster.publish(shop / "shop.zip")
    cluster.worker(shop / "algorithm.py").ready()
    for variable, value in cluster.env.items():
        monkeypatch.setenv(variable, value)
    monkeypatch.chdir(shop)
    for name in CLIENTS:
        run_examples(PUBLIC[name], vars(inspect.getmodule(PUBLIC[name])))
