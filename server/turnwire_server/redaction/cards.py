"""Finds card numbers: 13 to 19 digits that pass Luhn's check, are grouped as people write, and are no time or id."""

from collections.abc import Iterator
from itertools import accumulate

import regex

from turnwire_server.redaction.limits import check_time

_SPACE_OR_DASH = r"\p{Zs}\p{Pd}\p{Cf}\u2212\u30fc"
_LOOSE = rf"[{_SPACE_OR_DASH}]"
_QUOTE_MARKS = r"(?:(?<=\n)[> ]{1,12}+)?"
"""Of a mail's quoted line."""
_MAIL_GAP = r"(?:=\r?\n|&nbsp;)"
_GAP = rf"(?:(?:[{_SPACE_OR_DASH}\s.\uff0e\u00b7\u2022\u30fb_/]|{_MAIL_GAP}){{1,4}}{_QUOTE_MARKS})"
_UNBROKEN = regex.compile(r"(?<!\d)(\d{13,19})(?!\d)")
_GROUPED = regex.compile(rf"(?<!\d)(\d{{4,12}}+)(?={_GAP}\d{{3}})(?:{_GAP}(\d{{1,13}})(?!\d)){{1,4}}")
_SCATTERED = regex.compile(
    rf"(?<![\d+]|\d[.:]|\d{_LOOSE})(?=(?:\d{_LOOSE}?){{15}})(?:(\d{{1,15}}+){_LOOSE}?){{2,23}}+(?!\d)"
)
"""Digits in any grouping, as in dictation or after a slip. Up to seven more may follow, for an expiry and a code."""
_SHAPES = {(4, 4, 4, 4), (4, 6, 5), (4, 6, 4), (4, 4, 5), (4, 3, 3, 3), (4, 5, 6), (8, 8), (6, 13), (4, 12), (12, 4)}
_SHAPES |= {(4, 4, 8), (4, 8, 4), (8, 4, 4), (4, 4, 4, 7), *((4, 4, 4, last) for last in (1, 2, 3))}
_SHAPES |= {(4, 4, 4, 4, last) for last in (1, 2, 3)}
_IDS = regex.compile(r"(?i)[\da-f]{8}(?:-[\da-f]{4}){3}-[\da-f]{12}|(?=\d*[a-f])[\da-f]{24,}")
_IBAN = regex.compile(r"\b([A-Z]{2}[0-9]{2})(?:[ \u00a0-]?([A-Z0-9]{1,4})){3,8}")
_FRACTION = regex.compile(r"(?<=(?<![\d.,/])\d{1,12}\.|,\d{1,9}\.)")
_EPOCH_SECONDS = range(1_262_304_000, 2_208_988_800)
"""From 2010 to 2040, after which they begin as a Mastercard does."""
_YEAR, _MONTH, _DAY = r"(?:19|20)\d\d", r"(?:0[1-9]|1[0-2])", r"(?:0[1-9]|[12]\d|3[01])"
_TIME_OF_DAY = r"(?:[01]\d|2[0-3])\D?[0-5]\d\D?[0-5]\d\d{0,5}"
_DATES = regex.compile(rf"(?:(?:{_YEAR}(?:-?{_MONTH}-?{_DAY}(?:\D?{_TIME_OF_DAY})?)?|{_DAY}-{_DAY}-{_YEAR})(?:\D+|$))+")
_NEARBY = 48
_DOUBLED = (0, 2, 4, 6, 8, 1, 3, 5, 7, 9)


def find(text: str) -> Iterator[tuple[int, int, str]]:
    """Where each is, and its last four digits. They may overlap, as when an expiry date makes a second reading."""
    for found in _candidates(_UNBROKEN, text):
        if not _FRACTION.match(text, found.start()):
            yield from _best_reading(found, [1])
    for found in _candidates(_GROUPED, text, overlapped=True):
        sizes = tuple(map(len, _groups(found)))
        counts = [count for count in (4, 3, 2, 5) if count <= len(sizes) and sizes[:count] in _SHAPES]
        if counts and not _is_decimal(found):
            yield from _best_reading(found, counts)
    for found in _candidates(_SCATTERED, text):
        totals = list(accumulate(map(len, _groups(found))))
        counts = [totals.index(size) + 1 for size in (16, 15) if size in totals and totals[-1] - size <= 7]
        yield from _best_reading(found, counts)


def _candidates(pattern: "regex.Pattern[str]", text: str, *, overlapped: bool = False) -> "Iterator[regex.Match[str]]":
    for found in pattern.finditer(text, overlapped=overlapped, concurrent=True):
        check_time()
        yield found


def _spans(found: "regex.Match[str]") -> list[tuple[int, int]]:
    return [span for group in range(1, found.re.groups + 1) for span in found.spans(group)]


def _groups(found: "regex.Match[str]") -> list[str]:
    return [found.string[start:end] for start, end in _spans(found)]


def _is_decimal(found: "regex.Match[str]") -> bool:
    """Such as 4242.424242424242, or the end of one and the start of the next."""
    first, second = _groups(found)[:2]
    has_point = found.string[found.end(1)] == "." or _FRACTION.match(found.string, found.start())
    return bool(has_point) and len(first) + len(second) > 10


def _best_reading(found: "regex.Match[str]", counts: list[int]) -> Iterator[tuple[int, int, str]]:
    """The first of these counts of groups that makes a card."""
    for count in counts:
        digits = "".join(_groups(found)[:count])
        digits = digits if digits.isascii() else "".join(str(int(digit)) for digit in digits)
        start, end = found.start(), _spans(found)[count - 1][1]
        text = found.string
        if _passes_luhn(digits) and not _is_time(text[start:end]) and not _is_in_other_id(text, start, end):
            yield start, end, digits[-4:]
            return


def _is_time(written: str) -> bool:
    """Milli-, micro- or nanoseconds since 1970, or dates with or without a time of day."""
    if written.isdecimal() and len(written) in (13, 16, 19) and int(written[:10]) in _EPOCH_SECONDS:
        return True
    return bool(_DATES.fullmatch(written))


def _passes_luhn(digits: str) -> bool:
    return (sum(map(int, digits[::-2])) + sum(_DOUBLED[int(digit)] for digit in digits[-2::-2])) % 10 == 0


def _is_in_other_id(text: str, start: int, end: int) -> bool:
    """A UUID, a hash, or an IBAN that passes its own check."""
    around = (max(start - _NEARBY, 0), end + _NEARBY)
    if any(each.start() <= start and end <= each.end() for each in _IDS.finditer(text, *around)):
        return True
    for iban in _IBAN.finditer(text, *around, overlapped=True):
        account = ""
        for part, part_end in zip(iban.captures(2), iban.ends(2), strict=True):
            account += part
            is_around = iban.start() < start and end <= part_end
            if is_around and int("".join(str(int(each, 36)) for each in account + iban[1])) % 97 == 1:
                return True
    return False
