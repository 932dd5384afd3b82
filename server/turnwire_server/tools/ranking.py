"""Ranks tools for a query, by SQLite's full-text search over their names, descriptions and parameters."""

import json
import re
import sqlite3
import threading
import unicodedata
import weakref
from collections.abc import Collection, Iterator, Sequence
from hashlib import sha256
from itertools import islice

from cachetools import LRUCache, cached

from turnwire import v1 as pb

MAX_QUERY_LENGTH = 1000
MAX_INDEXED_LENGTH = 4000
"""Of a description, and of all parameters together."""
KEPT_BYTES = 64 << 20
_CONNECTION_BYTES = 256 << 10
_CHEAP_TO_SCORE = 100
_WEIGHTS = "3, 1.5, 0.6"
_HUMP = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})")
_UNSPACED = re.compile("[\u0e00-\u0eff\u3041-\u30fa\u30fc\u3400-\u9fff\uac00-\ud7a3\U00020000-\U0003134f]+")
"""Thai, Lao, Japanese and Chinese have no spaces, and Korean joins particles to its words."""
_WORD = re.compile(r"[^\s!-/:-@\[-`{-~\0]+")
"""It holds no ASCII punctuation, so in quotes it is never syntax."""


class ToolIndex:
    """One set of tools, ready to search from any thread."""

    def __init__(self, tools: Sequence[pb.ToolDefinition]) -> None:
        self._names = [tool.name for tool in tools]
        self._lock = threading.Lock()
        self._database = database = sqlite3.connect(":memory:", check_same_thread=False)
        weakref.finalize(self, database.close)
        columns = "name, description, parameters, content = '', tokenize = 'porter unicode61 remove_diacritics 2'"
        database.execute(f"CREATE VIRTUAL TABLE tools USING fts5({columns})")
        with database:
            rows = ((place, *map(_searchable, _texts(tool))) for place, tool in enumerate(tools))
            database.executemany("INSERT INTO tools (rowid, name, description, parameters) VALUES (?, ?, ?, ?)", rows)
        self.size = _CONNECTION_BYTES + len(database.serialize()) + 100 * len(tools)

    def best(self, query: str, count: int, without: Collection[str] = ()) -> list[str]:
        """Names, best first. A query that is a tool's name gets that tool first."""
        words = dict.fromkeys(f'"{word}"' for word in _WORD.findall(_searchable(query[:MAX_QUERY_LENGTH])))
        sql = f"SELECT rowid FROM tools WHERE tools MATCH ? ORDER BY bm25(tools, {_WEIGHTS}), rowid LIMIT ?"
        with self._lock:
            any_word = " OR ".join(list(filter(self._is_telling, words)) or words) or '""'
            rows = self._database.execute(sql, (any_word, count + len(without))).fetchall()
        exact = [query.strip()] if query.strip() in self._names else []
        ranked = dict.fromkeys(exact + [self._names[place] for (place,) in rows])
        return list(islice((name for name in ranked if name not in without), count))

    def _is_telling(self, word: str) -> bool:
        """BM25 gives no weight to a word that most tools have, and would still score them all for it."""
        [(count,)] = self._database.execute("SELECT count(*) FROM tools WHERE tools MATCH ?", [word])
        return bool(0 < count <= max(len(self._names) // 2, _CHEAP_TO_SCORE))


def _digest(tools: Sequence[pb.ToolDefinition]) -> bytes:
    return sha256(pb.Toolset(tools=tools).SerializeToString(deterministic=True)).digest()


@cached(LRUCache(KEPT_BYTES, lambda index: index.size), key=_digest, condition=threading.Condition())
def index_of(tools: Sequence[pb.ToolDefinition]) -> ToolIndex:
    """Shared by all runs that have the same tools."""
    return ToolIndex(tools)


def _texts(tool: pb.ToolDefinition) -> tuple[str, str, str]:
    parameters = " ".join(_wording(json.loads(tool.input_schema_json or "{}")))
    return f"{tool.name} {tool.label}", tool.description[:MAX_INDEXED_LENGTH], parameters[:MAX_INDEXED_LENGTH]


def _wording(schema: object) -> Iterator[str]:
    """The names, descriptions and choices in a schema, without its keywords."""
    for key, value in schema.items() if isinstance(schema, dict) else ():
        if key == "properties" and isinstance(value, dict):
            yield from value
        for each in value if isinstance(value, list) else [value]:
            if key in ("description", "enum") and isinstance(each, str):
                yield each
            yield from _wording(each)


def _searchable(text: str) -> str:
    text = unicodedata.normalize("NFKC", text)[: 2 * MAX_INDEXED_LENGTH]
    return _UNSPACED.sub(_letters_and_pairs, _HUMP.sub(" ", text)).lower()


def _letters_and_pairs(found: re.Match[str]) -> str:
    run = found[0]
    return f" {' '.join([*run, *(run[at : at + 2] for at in range(len(run) - 1))])} "
