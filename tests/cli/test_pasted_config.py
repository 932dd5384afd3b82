"""A config that was copied from a web page or a word processor."""

import pytest

from turnwire_server.config import load_config
from turnwire_server.errors import ConfigError


@pytest.mark.parametrize(("line", "name"), [('db =\xa0"a"', "NO-BREAK SPACE"), ("db = “a”", "LEFT DOUBLE QUOTATION")])
def test_a_character_that_only_looks_right_is_named(tmp_path, line, name):
    (tmp_path / "turnwire.toml").write_bytes(f"# Settings\r\n{line}\r\n".encode())
    with pytest.raises(ConfigError, match=f"line 2.*{name}"):
        load_config(tmp_path / "turnwire.toml")
