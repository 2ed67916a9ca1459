import catboost
import pandas
import pytest

from rankstream import GraphError, PackageError, Ranker, RankstreamError, pack
from rankstream.cli.flags import with_flag_names
from rankstream.models.backends.backend import ModelFile
from rankstream.models.packages.package import Package
from rankstream.ranking.algorithms.loader import load_algorithm
from tests.support import toy
from tests.support.cluster import run


def packed(package, folder, source=toy.SOURCE, **changes):
    options = changes
    return pack(load_algorithm(source), Package(package), folder / "new.zip", **options)


def foreign_model(folder, rows):
    frame = pandas.DataFrame(rows * 20)
    texts = [name for name in frame if isinstance(rows[0][name], str)]
    model = catboost.CatBoostRegressor(20, verbose=0, allow_writing_files=False)
    model.fit(frame, [1, 0] * 20, cat_features=texts).save_model(folder / "model.cbm")
    return model, {"main": ModelFile(folder / "model.cbm")}


def test_a_refreshed_table_changes_the_features_and_keeps_the_model(toy_package, tmp_path):
    old, new = Package(toy_package), Package(toy.repriced(toy_package, tmp_path, 1000))
    assert new.read("models/main.cbm") == old.read("models/main.cbm")
    assert new.manifest.training == old.manifest.training
    assert Ranker(toy.SOURCE, new).audit({"id": 1, "actions": [{"id": "i0"}]}).features["price"] == [1010]


def test_packing_does_not_vouch_for_changed_code(toy_package, tmp_path):
    with pytest.raises(PackageError, match="half_price"):
        packed(toy_package, tmp_path, toy.variant(tmp_path, ("price / 2", "price / 3")))


def test_a_model_trained_elsewhere_is_fed_by_column_name(toy_package, tmp_path):
    rows = [{"brand": "b0", "price": 10, "relevance": 0.9}, {"brand": "b1", "price": 47, "relevance": 0.1}]
    model, models = foreign_model(tmp_path, rows)
    ranker = Ranker(toy.SOURCE, packed(toy_package, tmp_path, models=models))
    audit = ranker.audit({"id": 1, "actions": [{"id": "i0", "relevance": 0.9}, {"id": "i1", "relevance": 0.1}]})
    assert audit.scores == model.predict(pandas.DataFrame(rows)).tolist()
    assert list(audit.features) == ["brand", "price", "relevance"]
    assert b"north" not in ranker.parameters.read("goldens.msgpack")


def test_a_model_that_reads_a_new_field_needs_examples(toy_package, toy_data, tmp_path):
    source = toy.variant(tmp_path, ("algorithm = ", 'graph.categorical("email", graph.shared.email)\nalgorithm = '))
    _, models = foreign_model(tmp_path, [{"email": "someone@example.com", "price": 1}, {"email": "b", "price": 2}])
    with pytest.raises(PackageError, match=r"'email'.*give `data=`"):
        packed(toy_package, tmp_path, source, models=models)
    assert (
        Ranker(source, packed(toy_package, tmp_path, source, models=models, data=toy_data)).rank(toy.request(1)).ranking
    )


@pytest.mark.parametrize(
    ("rows", "error", "message"),
    [
        ([{"prize": 1}, {"prize": 2}], GraphError, "which is no feature; did you mean 'price'"),
        ([{"brand": 1}, {"brand": 2}], PackageError, "'brand' is numerical in the model, but categorical"),
    ],
)
def test_a_model_with_wrong_columns_is_refused(toy_package, tmp_path, rows, error, message):
    with pytest.raises(error, match=message):
        packed(toy_package, tmp_path, models=foreign_model(tmp_path, rows)[1])


def test_an_unknown_member_is_refused(toy_package, tmp_path):
    with pytest.raises(RankstreamError, match="no table 'item'; did you mean 'items'"):
        packed(toy_package, tmp_path, tables={"item": tmp_path / "x.csv"})


def test_an_error_names_an_argument_in_python_and_a_flag_on_the_command_line(toy_package, tmp_path):
    (items := tmp_path / "items.csv").write_text(toy.write_items(items).read_text().replace("\ni", "\nx"))
    with pytest.raises(PackageError, match=r"or add `force=True`$"):
        packed(toy_package, tmp_path, tables={"items": items})
    refused = run("pack", toy.SOURCE, toy_package, "--table", items, "-o", tmp_path / "q.zip", ok=False)
    assert refused.stderr.endswith("or add --force\n")


@pytest.mark.parametrize(
    ("python", "flags"),
    [
        ('`hyperparameters={"score": "main:click"}`', "--set score=main:click"),
        ('`hyperparameters={"score": {"main": -1.0}}`', """--set 'score={"main": -1.0}'"""),
        ("give `data=`, or add `windows=3`", "give --data, or add --windows 3"),
        ("`unknown=1`", "`unknown=1`"),
    ],
)
def test_an_argument_is_spelt_as_its_flag(python, flags):
    assert with_flag_names(python) == flags
