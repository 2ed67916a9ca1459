import numpy as np
import pandas
import pytest
from sklearn.datasets import dump_svmlight_file

from rankstream import RankstreamError
from rankstream.offline.data.column_types import Conventions
from rankstream.offline.importers.movielens import import_movielens
from rankstream.offline.importers.open_bandit import import_open_bandit
from rankstream.offline.importers.svmlight import import_svmlight
from rankstream.offline.importers.writer import REWARDED
from tests.offline.test_import_table import examples_in


@pytest.mark.parametrize("with_qid", [True, False])
def test_svmlight_as_scikit_learn_writes_it(tmp_path, with_qid):
    matrix, source = np.array([[0.5, 0], [0, 2], [1, 1]]), tmp_path / "rank.train"
    queries = [1, 1, 2] if with_qid else None
    dump_svmlight_file(matrix, [3, 0, 1], str(source), zero_based=False, query_id=queries, comment="a comment")
    (tmp_path / "rank.train.query").write_text("2\n1\n")
    import_svmlight([source], tmp_path)
    first, second = examples_in(tmp_path)
    assert first["actions"] == [{"id": 1, "f1": 0.5}, {"id": 2, "f2": 2}]
    assert first["outcomes"] == [{"action": 1, "event": "relevance", "value": 3}]
    assert (first["id"], second["id"], len(second["actions"])) == ("1", "2", 1)


@pytest.mark.parametrize(
    ("text", "sizes", "message"),
    [
        ("1 qid:1 1:0.5\n0 qid:1 1:0,5\n", None, r"a.txt:2: expected LABEL"),
        ("1 qid:1 1:0.5 1:2\n", None, r"a.txt:1: .* each index once"),
        ("1 1:0.5\n", None, r"a.txt:1: the line has no qid:, and there is no a.txt.query"),
        ("1 1:1\n0 1:2\n", "1\n", r"a.txt:2: the sizes .* fewer lines"),
        ("1 1:1\n", "2\n", r"the sizes .* more lines"),
    ],
)
def test_a_bad_svmlight_line_is_named(tmp_path, text, sizes, message):
    (tmp_path / "a.txt").write_text(text)
    if sizes:
        (tmp_path / "a.query").write_text(sizes)
    with pytest.raises(RankstreamError, match=message):
        import_svmlight([tmp_path / "a.txt"], tmp_path)


def test_open_bandit(tmp_path):
    (tmp_path / "item_context.csv").write_text(",item_id,item_feature_0\n0,0,0.5\n1,1,-1\n")
    header = (
        ",timestamp,item_id,position,click,propensity_score,user_feature_0,user-item_affinity_0,user-item_affinity_1"
    )
    (tmp_path / "all.csv").write_text(f"{header}\n0,2019-11-24 00:00:17.004101+00:00,1,2,1,0.25,abc,0.0,3.0\n")
    assert import_open_bandit([tmp_path], tmp_path / "data", Conventions()) == {"examples": 1, "items": 2, REWARDED: 1}
    assert examples_in(tmp_path / "data") == [
        {
            "id": 1,
            "timestamp": 1574553617004,
            "shared": {"user_feature_0": "abc"},
            "actions": [{"id": "0", "affinity": 0}, {"id": "1", "affinity": 3}],
            "ranking": [{"id": "1", "position": 2, "propensity": 0.25}],
            "outcomes": [{"action": "1", "event": "click"}],
        }
    ]


def test_movielens_is_seeded_and_neither_histories_nor_negatives_give_the_answer_away(tmp_path):
    generator = np.random.default_rng(0)
    rows = [(user, film) for user in range(30) for film in generator.choice(200, 25, replace=False)]
    ratings = pandas.DataFrame(rows, columns=["userId", "movieId"])
    ratings["rating"] = generator.integers(1, 11, len(rows)) / 2
    ratings["timestamp"] = 1_500_000_000 + 3_000 * generator.integers(6, size=len(rows))
    (tmp_path / "movies.csv").write_text('movieId,title,genres\n1,"Up, Down (1995)",Comedy|Drama\n')

    def imported(frame, seed):
        frame.to_csv(tmp_path / "ratings.csv", index=False)
        import_movielens([tmp_path], tmp_path / "data", Conventions(), negatives=5, seed=seed)
        return examples_in(tmp_path / "data")

    examples = imported(ratings, 1)
    assert examples == imported(ratings.sample(frac=1, random_state=0), 1) != imported(ratings, 2)
    assert sum(len(one["outcomes"]) for one in examples) == (ratings.rating >= 4).sum()
    for one in examples:
        own = ratings[ratings.userId == int(one["shared"]["user"])]
        earlier = own[(own.timestamp * 1000 < one["timestamp"]) & (own.rating >= 4)]
        assert set(one["shared"]["liked"]) == set(map(str, earlier.movieId))
        assert len({action["id"] for action in one["actions"]} - set(map(str, own.movieId))) == 5
    (movie,) = pandas.read_parquet(tmp_path / "data/tables/movies.parquet").itertuples(index=False)
    assert (movie.movie, movie.year, list(movie.genres)) == ("1", 1995, ["Comedy", "Drama"])
