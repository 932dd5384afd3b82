"""A config that was copied from a web page or a word processor."""

import pytest

from turnwire_server.config import load_config
from turnwire_server.util.errors import ConfigError


@pytest.mark.parametrize(("line", "column"), [('db =\xa0"a"', 5), ("db = “a”", 6)])
def test_a_character_that_only_looks_right_is_pointed_at(tmp_path, line, column):
    (tmp_path / "turnwire.toml").write_bytes(f"\ufeff# Settings\r\n{line}\r\n".encode())
    with pytest.raises(ConfigError, match=rf"turnwire.toml: Invalid value \(at line 2, column {column}\)"):
        load_config(tmp_path / "turnwire.toml")
