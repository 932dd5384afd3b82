"""What `redact` takes out of a text, and what it leaves."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from turnwire_server import schemas
from turnwire_server.redaction import limits
from turnwire_server.redaction.text import redacted

CARD = "4532015112830366"
MARK = "[card ending 0366]"


def redact(text, *entries, **options):
    """Also checks that a second pass changes nothing."""
    entries = entries or ("cards",)
    with limits.limited():
        once = redacted(text, entries, **options)
        assert redacted(once, entries, **options) == once
    return once


def grouped(gap, card=CARD):
    return gap.join(card[start : start + 4] for start in range(0, len(card), 4))


@pytest.mark.parametrize(
    "written",
    [
        *map(grouped, ["", " ", "-", ".", "  ", " - ", "\u00a0", "\u202f", "\u2013", "\u200b", "\t", "\n", "\\n"]),
        grouped("\u3000", "".join(chr(0xFF10 + int(digit)) for digit in CARD)),
        grouped(" ", "".join(chr(0x660 + int(digit)) for digit in CARD)),
        " ".join(CARD),
        "4532&nbsp;0151 =\r\n1283 0366",
        "4532 0151\r\n> > 1283 0366",
        "45320151 12830366",
        "4532 015 11283 0366",
        "".join(f"\\u003{digit}" for digit in CARD),
    ],
)
@pytest.mark.parametrize(
    "around",
    ["{}", "Use {}.", "{} 12/29 123", "{} 123", "cvv 123, {}", "卡号{}です", "card{}exp", "card_{}.pdf", "7,{},8"],
)
def test_a_card_goes_however_it_is_written(written, around):
    assert redact(around.format(written)) == around.format(MARK)


@pytest.mark.parametrize(
    "card",
    ["3782 822463 10005", "3056 930902 5904", "4222222222222", "2223003122003222", "6205 5000 0000 0000 004"],
)
def test_cards_of_other_lengths_and_issuers_go(card):
    assert redact(f"({card})") == f"([card ending {card.replace(' ', '')[-4:]}])"


def test_no_number_beside_a_card_saves_a_part_of_it():
    for other in range(1000, 1200):
        for text in (f"{other * 3} {grouped(' ')}", f"{grouped(' ')} {other}", f"12/29 {CARD} {other}"):
            assert not {"4532", "0151", "1283", CARD} & set(redact(text).split()), text


@pytest.mark.parametrize(
    "template",
    [
        "176722560000{}",
        "176722560000000{}",
        "176722560000000000{}",
        "2026010112000{}",
        "2026-01-01 12:00:00.12345{}",
        "45320151128303660000{}",
        "45320151128{}",
        "0.453201511283036{}",
        "[1.5,0.453201511283036{}]",
        "4532.01511283036{}",
        "48.856614 2.35222{}1",
        "+49 30 1234 5678 901{}",
        "402-1234567-123456{}",
        "45320151-1283-036{}-a456-426614174000",
        "ab453201511283036{}cdef0123456789ab",
        "2019 2020 2021 202{}",
        "2026010112000012{}",
        "2026-01-01 2026-02-1{}",
        "20260101-2026021{}",
        "01-31-2026 - 02-1{}-2026",
    ],
)
def test_other_numbers_stay_whatever_their_last_digit(template):
    for text in map(template.format, range(10)):
        assert redact(text) == text


@pytest.mark.parametrize(
    "template",
    [
        "123456781234567{}",
        "012345678901234{}",
        "789012345678{}",
        "9876543210987{}",
        "1767225600000{}",
        "1767 2256 0000 000{}",
        "2026130112000{}",
        "2026010125000{}",
        "21310000000000{}",
    ],
)
def test_any_number_that_passes_the_check_and_is_no_time_goes(template):
    assert sum(redact(text) != text for text in map(template.format, range(10))) == 1


def test_a_number_that_fails_the_check_stays():
    assert redact("4532 0151 1283 0367") == "4532 0151 1283 0367"


@pytest.mark.parametrize("gap", ["", " "])
def test_an_iban_stays_though_a_part_of_it_passes_the_check(gap):
    account = f"{CARD}00"
    iban = grouped(gap, f"DE{98 - int(f'{account}131400') % 97:02}{account}")
    assert redact(f"to {iban} NOW") == f"to {iban} NOW"


def test_json_stays_json_with_its_other_digits_and_its_layout():
    text = (
        f'{{"n": {CARD}, "f": {CARD}.0, "cents": 1.10,\n "s": "a\\n{CARD}\\"", "in": "{{\\"k\\": \\"\\\\n{CARD}\\"}}"}}'
    )
    expected = text.replace(f"{CARD}.0", CARD).replace(f": {CARD}", f': "{MARK}"').replace(CARD, MARK)
    assert redact(text) == expected
    assert redact(CARD, is_data=True) == f'"{MARK}"'


def test_keys_that_differed_still_differ():
    kept = redact('{"ann@x.co": 1, "bob@x.co": {"ann@x.co": 2}}', r"pattern:\w+@x\.co")
    assert schemas.parse(kept) == {"[redacted]": 1, "[redacted][#2]": {"[redacted]": 2}}


WORDS = st.text('a4 "\\\n,:]é😀', max_size=6) | st.just(CARD)
VALUES = st.recursive(
    WORDS | st.sampled_from([4, -4.5, int(CARD), None, True]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=3) | inner.map(json.dumps),
    max_leaves=6,
)


@settings(max_examples=150, deadline=None)
@given(VALUES, st.sampled_from([r"\d+", r"[a-z]+", r'".', r"\\.", ".+", "a*", "😀", r"\]"]))
def test_no_pattern_breaks_json(value, pattern):
    kept = redact(json.dumps(value), "cards", f"pattern:{pattern}", is_data=True)
    schemas.parse(kept)
    assert CARD not in kept


@pytest.mark.parametrize(
    ("around", "secret"),
    [
        ("key {} here", "sk-proj-" + "a1B2" * 12),
        ("({})", "ghp_" + "a1B2" * 9),
        ("{}, then", "AKIAIOSFODNN7EXAMPLE"),
        ("is {}.", "eyJhbGciOiJIUzI1NiJ9.eyJzdWIiOiJhbm4ifQ." + "a1B2" * 10),
        ("a\n{}\nb", "-----BEGIN RSA PRIVATE KEY-----\nMIIE+/a\nb==\n-----END RSA PRIVATE KEY-----"),
        ("a\n{}", "-----BEGIN PRIVATE KEY-----\nMIIE+/a\nb"),
        ("postgres://ann:{}@db/shop", "hunter22"),
        ('{{"password": "{}", "n": 1}}', "correct horse"),
        ("DB_PASSWORD={}\nPORT=1", "hunter22"),
        ("Authorization: {}\nHost: a", "Bearer abc123def456"),
        ("https://a.test/?api_key={}&page=2", "abcdef"),
    ],
)
def test_a_secret_goes_whole(around, secret):
    assert redact(around.format(secret), "secrets") == around.format("[redacted]")


def test_what_a_tool_needs_back_is_no_secret():
    text = (
        '{"next_page_token": "abc123def", "token": "tok_12345", "url": "/a?code=SAVE10&key=7"} I lost my password: help'
    )
    assert redact(text, "secrets") == text


def test_a_pattern_takes_a_cards_last_digits_too_and_leaves_marks_alone():
    assert redact(f"{CARD} 1234", "cards", r"pattern:\d{4}") == "[redacted] [redacted]"
    assert redact(f"{MARK} 1234", r"pattern:\d{4}") == f"{MARK} [redacted]"


def test_a_pattern_that_backtracks_is_stopped():
    with pytest.raises(limits.TooSlow):
        redact("a" * 60 + "!", "pattern:(a|aa)+$")


def test_a_text_that_takes_too_long_is_not_passed_unchecked(monkeypatch):
    monkeypatch.setattr(limits, "SECONDS", 0.01)
    with pytest.raises(limits.TooSlow):
        redact("4242 " * 100_000)
