"""Takes keys and passwords out of text that will be logged, stored or shown."""

import re
from collections.abc import Iterable
from urllib.parse import quote

MASK = "***"
MATCHED_INSIDE_WORDS = 6
"""A shorter secret, such as a local server's key "x", is matched only as a whole word."""
_USER_IN_URL = re.compile(r"(?<=://)[^\s/@]+@")
KEY_NAMES = r"(?:api|access|secret|private|subscription|functions|master)[_-]?key"
_IN_PATH = r"hooks\.slack\.com/\w{1,20}/|discord(?:app)?\.com/api/webhooks/|api\.telegram\.org/bot"
_QUOTE = r"""\\{0,3}["']"""
_THEN_QUOTED = rf"(?:{_QUOTE})?\s?[:=]\s?\[?b?{_QUOTE}"
"""What comes between a name and its value in JSON, or in a printed dict or object."""
_SCHEME = r"basic|bearer|digest|token|api-?key|aws4|oauth"
_TOKEN = r"[\w.~+/=-]"
_AUTH_SCHEMES = {"Basic", "Bearer"}
# Each begins with its literal, which is fast to search for, and only then looks behind for the word's start.
KNOWN_FORMS = {
    "a private key": re.compile(r"-----BEGIN [A-Z ]{0,20}PRIVATE KEY"),
    "an API key": re.compile(r"sk(?<![\w-]sk)(?:-|_live_)(?=[\w-]{0,60}\d)[\w-]{20}", re.ASCII),
    "an AWS access key": re.compile(r"A[KS]IA[A-Z0-9]{16}\b", re.ASCII),
    "a GitHub token": re.compile(r"gh[pousr]_[A-Za-z0-9]{30}|github_pat_\w{30}", re.ASCII),
    "a Google API key": re.compile(r"AIza[\w-]{35}", re.ASCII),
    "a Slack token": re.compile(r"xox[abprs]-\d{6}"),
    "a signed web token": re.compile(r"\.eyJ[\w-]{10,2000}+\.[\w-]{20}", re.ASCII),
    "a password in a URL": re.compile(r"://[^\s:/@]{1,64}+:[^\s/@]{4,128}+@"),
}


def credential_places(words: str, query_names: str) -> list[tuple[str, str]]:
    """Patterns for what comes before a credential, each with one for the credential. `words` end its names."""
    name = rf"[\w.-]{{0,40}}?(?:{words})"
    return [
        (rf"[?&;](?:{name}|{query_names})=(?=[^\s&])|{_IN_PATH}", r"""[^\s&#"'<>\\]+"""),
        (rf"(?:authorization|cookie|{words}){_THEN_QUOTED}", r"""[^\n"'\\]{6,}"""),
        # A list of pairs, a Go map, and lines of HTTP.
        (rf"{_QUOTE}(?:authorization|cookie|x-{name}){_QUOTE},\s?b?{_QUOTE}", r"""[^\n"'\\]{6,}"""),
        (r"\b(?:authorization|cookie):\[", r"[^\n\]]+"),
        (rf"\bauthorization:\s?(?={_SCHEME}|{_TOKEN}{{16}})|\bcookie:\s?(?=\S{{1,99}}=)", r"""[^\n"']+"""),
        (rf"(?:(?<![\w.-])x-{name}|(?:api|private|subscription)-?(?:key|token)):\s?\[?", f"{_TOKEN}{{6,}}"),
        (rf"\bbearer\s(?={_TOKEN}*\d)", f"{_TOKEN}{{6,}}"),
    ]


_CREDENTIALS = [
    re.compile(f"({before}){secret}", re.IGNORECASE)
    for before, secret in credential_places(
        rf"{KEY_NAMES}|token|secret|passw(?:or)?d|signature|credentials?",
        "key|sig|pwd|pass|auth|code|appid|jwt|session_?id",
    )
]


class Redactor:
    """Masks known secrets, as written or URL-encoded, and any credential in a URL or a header.

    A secret may be a list of keys or a header such as "Bearer KEY", so each of its words is masked by itself.
    Words under `min_length` are left alone, for callers whose "secrets" may be plain settings such as "1" or "true".
    """

    def __init__(self, secrets: Iterable[str], *, min_length: int = 1) -> None:
        words = {word for secret in secrets for word in re.split(r"[\s,]+", secret) if len(word) >= min_length}
        words -= _AUTH_SCHEMES
        words |= {quote(word, safe="", errors="replace") for word in words}
        # The longest comes first, in case one secret begins with another.
        patterns = [_pattern(word) for word in sorted(words, key=len, reverse=True)]
        self._secrets = re.compile("|".join(patterns)) if patterns else None

    def redact(self, text: str) -> str:
        if self._secrets is not None:
            text = self._secrets.sub(MASK, text)
        return mask_credentials(text)


def mask_credentials(text: str) -> str:
    """Masks what stands where URLs and headers carry a credential, as an HTTP library's error often quotes them."""
    for pattern in _CREDENTIALS:
        text = pattern.sub(rf"\1{MASK}", text)
    return _USER_IN_URL.sub(f"{MASK}@", text)


def _pattern(word: str) -> str:
    return re.escape(word) if len(word) >= MATCHED_INSIDE_WORDS else rf"(?<!\w){re.escape(word)}(?!\w)"
