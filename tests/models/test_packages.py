import json
import zipfile

import msgpack
import pytest

from rankstream import PackageError, Ranker
from rankstream.models.packages.package import Package
from tests.support import toy

PRICE = 'graph.numerical("price", item["price"])\n'
END = "algorithm = "


def rewritten(source, target, change):
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "w") as new:
        for name in old.namelist():
            if (content := change(name, old.read(name))) is not None:
                new.writestr(name, content)
    return target


@pytest.mark.parametrize(
    "edits",
    [
        [(PRICE, ""), (END, PRICE + END)],
        [(END, f'graph.numerical("new", graph.table("more", x=float)[graph.shared.email]["x"])\n{END}')],
        [("price / 2", "price * 0.5")],
        [
            ("    region: str | None = None", "    email: str\n    region: str | None = None"),
            ("    email: str | None = None\n", ""),
        ],
    ],
    ids=["reordered", "added", "refactored", "an unread field became required"],
)
def test_harmless_changes_to_the_code_keep_the_scores(toy_package, tmp_path, edits):
    changed, original = Ranker(toy.variant(tmp_path, *edits), toy_package), Ranker(toy.SOURCE, toy_package)
    assert changed.rank(toy.request(1)).ranking == original.rank(toy.request(1)).ranking


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (PRICE, "", "does not define: price"),
        ('numerical("price"', 'categorical("price"', "'price' is numerical in the package, but categorical"),
        ("price / 2", "price / 3", r"other values .* for 'half_price' \(was"),
        ("None if price is None", "0 if price is None", r"'half_price' \(was None, is 0"),
        ('"region", graph.shared.region', '"region", graph.shared.email', "'region' reads the field 'email'"),
        ("    return 1\n", "    return undefined\n", "feature 'fragile' failed"),
        ("price=float", "price=int", "'price' reads a column items.price of int"),
        ('version="1"', 'version="2"', "for toy version 1, but the code is toy version 2"),
    ],
)
def test_changed_code_is_refused_by_name(toy_package, tmp_path, old, new, message):
    with pytest.raises(PackageError, match=message):
        Ranker(toy.variant(tmp_path, (old, new)), toy_package)


def test_goldens_cover_present_and_missing_values_and_hold_no_unread_field(toy_package):
    content = Package(toy_package).read("goldens.msgpack")
    assert b"example.com" not in content
    goldens = msgpack.unpackb(content)
    for name in ("relevance", "price", "brand", "region", "brand_clicks", "half_price"):
        assert {value is None for golden in goldens for value in golden["features"][name]} == {True, False}, name


@pytest.mark.parametrize("member", ["models/main.cbm", "tables/items.parquet", "goldens.msgpack"])
@pytest.mark.parametrize("damage", [lambda c: c[:-1] + bytes([c[-1] ^ 1]), lambda c: c[:20], lambda c: None])
def test_a_damaged_member_is_named(toy_package, tmp_path, member, damage):
    path = rewritten(toy_package, tmp_path / "p.zip", lambda name, c: damage(c) if name == member else c)
    with pytest.raises(PackageError, match=f"damaged.*{member}"):
        Ranker(toy.SOURCE, path)
    with pytest.raises(PackageError, match=member):
        Package(path).check_members()


def test_a_file_that_is_cut_short_absent_or_from_a_later_release(toy_package, tmp_path):
    (tmp_path / "short.zip").write_bytes(toy_package.read_bytes()[:-100])
    with pytest.raises(PackageError, match="cannot be read as a package"):
        Package(tmp_path / "short.zip")
    with pytest.raises(PackageError, match="there is no package"):
        Package(tmp_path / "absent.zip")
    later = rewritten(toy_package, tmp_path / "later.zip", lambda name, _: json.dumps({"format": 2}))
    with pytest.raises(PackageError, match="upgrade rankstream"):
        Package(later)


def test_the_id_follows_the_content(toy_package, tmp_path):
    copy = rewritten(toy_package, tmp_path / "copy.zip", lambda _, content: content)
    assert Package(copy).id == Package(toy_package).id != Package(toy.repriced(toy_package, tmp_path, 1)).id
