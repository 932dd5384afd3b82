"""A search of what the user typed reads few of its parts, and finds what a search of the whole would."""

import random

from turnwire_server.policy import typed_text, whole_words
from turnwire_server.policy.typed_text import TypedText

PIECES = ["ann", "X", "co", "7", "50", "é", "東京", "_", ".", "@", "-", " ", " ", " "]


def test_it_finds_what_a_search_of_the_whole_finds(monkeypatch):
    monkeypatch.setattr(typed_text, "PART_LENGTH", 30)
    monkeypatch.setattr(typed_text, "MAX_INDEXED_LENGTH", 50)
    rng, typed = random.Random(0), TypedText(10_000)
    texts = ["".join(rng.choices(PIECES, k=rng.randrange(30))) for _ in range(60)]
    for text in texts:
        typed.add(text)
    values = ("".join(rng.choices(PIECES, k=rng.randrange(1, 5))) for _ in range(3000))
    whole = whole_words.folded("\0".join(texts))
    expected = {each: whole_words.has_whole(whole, each) for value in values for each in whole_words.spellings(value)}
    assert {each: typed.has_whole(each) for each in expected} == expected
    assert 100 < sum(expected.values()) < len(expected) - 100


def test_it_reads_little_of_a_long_conversation_and_forgets_the_oldest(monkeypatch):
    typed = TypedText(1_000_000)
    for number in range(5000):
        assert typed.is_whole or number > 3000
        typed.add(f"ann{number}@x.co " + "word " * 50)
    found = [typed.has_whole(f"ann{each}@x.co") for each in (0, 2000, 4999)]
    assert (found, typed.is_whole) == ([False, True, True], False)
    monkeypatch.setattr(whole_words, "has_whole", lambda text, _: len(text))
    assert typed.has_whole("bob@x.co") < 200_000
