"""What the fuzzer has found, each as the whole kind of fault."""

import io
import zipfile

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankstream import PackageError, Ranker
from rankstream.models.packages.package import Package
from tests.fuzz.targets import Targets
from tests.support import toy

TABLE = "tables/items.parquet"


@pytest.fixture(scope="module")
def targets(toy_package):
    return Targets(toy_package)


def member(package, name):
    with zipfile.ZipFile(package) as archive:
        return archive.read(name)


def load(targets, changed):
    return Ranker(toy.SOURCE, Package("forged", io.BytesIO(targets.repacked(changed))))


@pytest.mark.parametrize("target", ["request", "event", "package"])
@given(st.data())
def test_damaged_seeds(targets, target, data):
    content = bytearray(data.draw(st.sampled_from(targets.seeds(target))))
    for position, value in data.draw(st.lists(st.tuples(st.integers(0, 10**6), st.integers(0, 255)), max_size=3)):
        content[position % len(content)] = value
    getattr(targets, target)(bytes(content))


def test_column_metadata_that_pyarrow_would_abort_on(targets, toy_package):
    """A required column's footer cannot have two definition levels."""
    optional, required = b"\x25\x02\x18\x05brand", b"\x25\x00\x18\x05brand"
    content = member(toy_package, TABLE)
    assert optional in content
    with pytest.raises(PackageError, match="histogram size mismatch"):
        load(targets, {TABLE: content.replace(optional, required)})


@pytest.mark.parametrize("as_type", [pyarrow.binary(), pyarrow.string()], ids=["another type", "not UTF-8"])
def test_a_column_of_bytes(targets, toy_package, as_type):
    table, file = pyarrow.parquet.read_table(io.BytesIO(member(toy_package, TABLE))), io.BytesIO()
    pyarrow.parquet.write_table(table.set_column(1, "brand", pyarrow.array([b"\x9b"] * len(table)).view(as_type)), file)
    with pytest.raises(PackageError, match=f"cannot read {TABLE}"):
        load(targets, {TABLE: file.getvalue()})
