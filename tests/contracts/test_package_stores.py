"""What every `PackageStore` must do, and what those that workers serve from must do as well."""

import pytest

from rankstream.features.errors import Unavailable
from rankstream.ranker import Ranker
from rankstream.stream.stores.registry import open_package_store
from tests.support import toy
from tests.support.servers import wait_until


def on_a_server(name):
    return pytest.param(name, marks=pytest.mark.server)


@pytest.fixture(params=["folder", on_a_server("redis")])
def store(request, tmp_path):
    if request.param == "redis":
        return request.getfixturevalue("redis_store")
    places = {"folder": str(tmp_path), "file": tmp_path.as_uri() + "/new"}
    return open_package_store(places.get(request.param) or request.getfixturevalue(request.param), "rank")


@pytest.mark.parametrize("store", ["folder", "file", on_a_server("redis"), on_a_server("s3")], indirect=True)
def test_what_is_put_can_be_read(store, package):
    assert not store.has(package.id)
    with pytest.raises(Unavailable, match=package.id):
        store.open(package.id)
    store.put(package)
    store.put(package)
    opened = store.open(package.id)
    assert store.has(package.id)
    assert (opened.id, opened.manifest) == (package.id, package.manifest)
    assert opened.read("models/main.cbm") == package.read("models/main.cbm")
    stored = Ranker(toy.SOURCE, opened).audit({"id": 1, "actions": [{"id": key} for key in ("i1", "", "*", "i0")]})
    assert (stored.features["brand"], stored.features["price"]) == (["b1", None, None, "b0"], [47, None, None, 10])


def test_the_lock_excludes_others_until_it_is_released(store):
    with store.lock(0), pytest.raises(Unavailable, match="holds the lock"), store.lock(0):
        pass
    with store.lock(0):
        pass


def test_notes_are_replaced_and_removed_and_kept_apart_by_kind(store):
    for kind, name, content in [("a", "x/..", b"old"), ("a", "x/..", b"new"), ("a", "y", b"gone"), ("a", "y", None)]:
        store.write_note(kind, name, content)
    store.write_note("b", "x/..", b"other")
    assert (store.notes("a"), store.notes("b"), store.notes("c")) == ([b"new"], [b"other"], [])


def test_heartbeats_are_replaced_withdrawn_and_expire(store):
    store.announce("a/..", b"old", 60)
    store.announce("a/..", b"new", 60)
    store.announce("b", b"gone", 60)
    store.announce("b", b"", 0)
    store.announce("c", b"brief", 0.05)
    wait_until(lambda: store.heartbeats() == [b"new"])
