"""Words by Unicode's rules, and the terms that older packages keep."""

import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankstream.features.columns.frame import REVISION
from rankstream.features.transforms.terms import Terms
from rankstream.features.transforms.words import split_words


def terms(text, revision=REVISION, language=None):
    return Terms(language, stems=True).analyse(text, revision)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("C# c++ C, F♯ c++11", ("c#", "c++", "c", "f#", "c++", "11")),
        ("salt+pepper #1 a + b", ("salt", "pepper", "1", "a", "b")),
        ("3.5mm 1,000 U.S.A. end.", ("3.5mm", "1,000", "u.s.a", "end")),
        ("Ocean\u2019s l'amour title:up", ("oceans", "l", "amour", "title", "up")),
        ("one\u200btwo Acme™", ("one", "two", "acme")),
        ("हिन्दी 한국어 😀", ("हिन्दी", "한국어", "😀")),
        ("東京都", ("東", "東京", "京", "京都", "都")),
    ],
)
def test_the_terms_of_a_text(text, expected):
    assert terms(text) == expected


@pytest.mark.parametrize(
    ("query", "text"),
    [
        ("waschmaschine", "Wasch\xadmaschine"),
        ("wordjoiner", "word\u2060join\ufeffer\u200e"),
        ("كتاب", "كِتَــاب"),
        ("احمد", "أَحْمَد"),
        ("שלום", "שָׁלוֹם"),
        ("замок", "за́мок"),
        ("میخواهم", "\u200c".join(["می", "خواهم"])),
        ("猫", "吾輩は猫である"),
        ("葛飾", "葛\U000e0100飾区"),
    ],
)
def test_a_query_finds_its_word_however_that_is_marked(query, text):
    assert set(terms(query)) <= set(terms(text))
    assert terms(query)


def test_a_possessive_has_its_noun_s_stem():
    assert terms("Ocean's", language="english") == terms("ocean", language="english")


@pytest.mark.parametrize("revision", [0, 1])
def test_an_older_package_keeps_its_terms(revision):
    assert terms("C# don't 3.5 a\xadb 東京都", revision) == ("c", "don", "t", "3", "5", "a", "b", "東京", "京都")


@pytest.mark.parametrize("revision", range(REVISION + 1))
@pytest.mark.parametrize("marks", ["\u0301\u0316", "\u0f73\u0301", "\uff9e\u0334"])
def test_no_long_run_of_marks_is_put_in_order(monkeypatch, revision, marks):
    normalize, lengths = unicodedata.normalize, []
    monkeypatch.setattr(unicodedata, "normalize", lambda form, text: lengths.append(len(text)) or normalize(form, text))
    assert split_words("a" + marks[0] * 50_000 + marks[1] * 50_000, revision)
    assert max(lengths) < 100


@given(st.text(), st.integers(0, 50), st.sampled_from("\xad\u200d\u2060\ufe0f\ufeff"))
def test_an_invisible_character_changes_no_term(text, place, invisible):
    assert terms(text[:place] + invisible + text[place:]) == terms(text)
