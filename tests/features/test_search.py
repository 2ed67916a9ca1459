import math

import pytest
from hypothesis import given
from hypothesis import strategies as st
from rapidfuzz.distance import OSA

from rankstream import Action, Algorithm, CatBoost, FeatureGraph, GraphError, Ranker, Struct, pack, train
from rankstream.features import bm25, fuzzy_match, phrase_match, prefix_match, query_key, terms
from tests.features.harness import Engine, new_graph, request, values_of
from tests.support import toy

TITLES = {"a": "The Big Sleep", "b": "Sleeping, sleeping beauty", "c": "Amélie", "d": "Big", "e": ""}


def matched(function, query, text, **options):
    graph = new_graph()
    node = function(graph.shared.query, graph.action.brand, **options)
    return values_of(graph, node, request({"id": 1, "brand": text}, query=query))[0]


@pytest.mark.parametrize(
    ("function", "query", "text", "expected"),
    [
        (phrase_match, "big sleep", "The BIG Sleep", 1),
        (phrase_match, "sleep big", "The Big Sleep", 0.5),
        (prefix_match, "ame", "Amélie", 1),
        (prefix_match, "lie", "Amélie", 0),
        (fuzzy_match, "amelei", "Amélie", pytest.approx(5 / 6)),
        (fuzzy_match, "big", "", 0),
        *(
            (function, *pair, None)
            for function in (phrase_match, prefix_match, fuzzy_match)
            for pair in ((" ?", "a"), ("a", None))
        ),
    ],
)
def test_matches(function, query, text, expected):
    assert matched(function, query, text) == expected


WORDS = st.lists(st.sampled_from(["a", "b", "c"]), min_size=1, max_size=7)


@given(WORDS, WORDS)
def test_a_phrase_match_is_the_longest_run_that_the_text_contains(query, text):
    runs = (query[start:end] for start in range(len(query)) for end in range(start, len(query) + 1))
    longest = max(len(run) for run in runs if " ".join(run) in " ".join(text))
    assert matched(phrase_match, " ".join(query), " ".join(text)) == longest / len(query)


SHORT_WORDS = st.lists(st.text("abc", min_size=1, max_size=4), min_size=1, max_size=6)


@given(SHORT_WORDS, SHORT_WORDS)
def test_a_prefix_match_is_the_share_of_the_words_that_start_one_of_the_text_s(query, text):
    found = [any(word.startswith(prefix) for word in text) for prefix in query]
    assert matched(prefix_match, " ".join(query), " ".join(text)) == sum(found) / len(found)


TEXTS = st.none() | st.lists(st.sampled_from(["ab", "ba", "abc", "c"]), max_size=3).map(" ".join)


@given(st.lists(st.tuples(TEXTS, st.lists(TEXTS, max_size=4)), min_size=1, max_size=3))
def test_a_fuzzy_match_in_a_batch_is_the_mean_likeness_of_the_nearest_words_in_either_direction(searches):
    def plain(query, text):
        if not query or text is None:
            return None
        nearest = [max((OSA.normalized_similarity(a, b) for b in text.split()), default=0) for a in query.split()]
        return pytest.approx(sum(nearest) / len(nearest))

    graph = new_graph()
    graph.value("found", fuzzy_match(graph.shared.query, graph.action.brand))
    graph.value("covered", fuzzy_match(graph.action.brand, graph.shared.query))
    requests = (
        request(*({"id": n, "brand": t} for n, t in enumerate(texts)), query=query) for query, texts in searches
    )
    assert Engine(graph).each(*requests) == [
        {"found": [plain(query, text) for text in texts], "covered": [plain(text, query) for text in texts]}
        for query, texts in searches
    ]


WORDS_OF_ANY_SIZE = st.text("ab\u0915", min_size=1, max_size=6) | st.text("ab\u0915", min_size=25, max_size=70)


@given(st.lists(WORDS_OF_ANY_SIZE, min_size=1, max_size=8), st.integers(1, 20), st.lists(WORDS_OF_ANY_SIZE, max_size=4))
def test_a_fuzzy_match_takes_the_first_64_words_of_a_query_and_the_first_40_letters_of_a_word(words, repeats, text):
    query = words * repeats
    nearest = [max((OSA.normalized_similarity(a[:40], b[:40]) for b in text), default=0) for a in query[:64]]
    assert matched(fuzzy_match, " ".join(query), " ".join(text)) == pytest.approx(sum(nearest) / len(nearest))


@pytest.mark.parametrize(
    ("language", "first", "second", "is_same"),
    [
        ("english", "Running shoes", "shoe run", True),
        ("german", "Häuser", "haus", True),
        ("french", "cafés", "CAFE", True),
        ("portuguese", "informação", "informações", True),
        ("spanish", "año", "ano", False),
        ("swedish", "får", "far", False),
        (None, "Ångström", "angstrom", True),
        (None, "東京", "京都", False),
    ],
)
def test_a_query_s_key_follows_its_language(language, first, second, is_same):
    def key(query):
        graph = new_graph()
        return values_of(graph, query_key(graph.shared.query, language=language), request("a", query=query))

    assert (key(first) == key(second)) == is_same


def test_mistakes_are_named():
    graph = new_graph()
    with pytest.raises(GraphError, match="did you mean 'english'"):
        terms(graph.shared.query, language="englsh")
    with pytest.raises(GraphError, match="needs a table's column"):
        bm25(graph.shared.query, graph.action.brand)


class Search(Struct, frozen=True):
    query: str = ""


def lucene(query, title, titles):
    texts = [text.lower().replace(",", "").replace("ing", "").split() for text in (title, *filter(None, titles))]
    words, mean = texts[0], sum(map(len, texts[1:])) / len(texts[1:])
    holders = {term: sum(term in text for text in texts[1:]) for term in query.split()}
    return sum(
        math.log(1 + (len(texts) - 1 - count + 0.5) / (count + 0.5))
        * words.count(term)
        / (words.count(term) + 1.2 * (0.25 + 0.75 * len(words) / mean))
        for term, count in holders.items()
    )


def test_bm25_has_the_statistics_of_the_package_s_table_also_after_a_refresh(tmp_path):
    graph = FeatureGraph(shared=Search, action=Action)
    film = graph.table("films", title=str)[graph.action.id]
    graph.numerical("bm25", bm25(graph.shared.query, film.title, language="english"))
    algorithm = Algorithm("films", version="1", features=graph, model=CatBoost(iterations=3))
    asked = {"shared": {"query": "big sleep"}, "actions": [{"id": name} for name in "abc"]}
    clicks = [{"id": n, "outcomes": [{"action": "abc"[n % 3], "event": "click"}]} | asked for n in range(30)]
    films = toy.write_data(tmp_path, clicks) / "tables/films.jsonl"
    package = None
    for number, titles in enumerate((TITLES, TITLES | {"f": "Big fish", "g": "Big night"})):
        toy.write_lines(films, ({"id": name, "title": title} for name, title in titles.items()))
        output = tmp_path / f"{number}.zip"
        package = (
            pack(algorithm, package, output, tables={"films": films}) if package else train(algorithm, tmp_path, output)
        )
        expected = [lucene("big sleep", titles[name], titles.values()) for name in "abc"]
        assert Ranker(algorithm, package).audit({"id": 1} | asked).features["bm25"] == pytest.approx(expected)
