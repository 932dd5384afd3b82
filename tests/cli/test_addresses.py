"""Each way to name a database, and that no text about one shows its password."""

from pathlib import Path

import pytest

from turnwire_server.app import Server
from turnwire_server.cli.connecting import Target
from turnwire_server.config import Config, load_config
from turnwire_server.util.errors import ConfigError

URL = "postgresql://ann:hunter2@db.invalid:5432/shop?sslmode=require"


def test_a_config_takes_a_path_a_url_a_variable_or_a_file(tmp_path, monkeypatch):
    def db(value):
        (tmp_path / "turnwire.toml").write_text(f"db = {value}")
        return load_config(tmp_path / "turnwire.toml").db

    monkeypatch.setenv("SHOP_DB", URL)
    (tmp_path / "secret").write_text(f"{URL}\n")
    assert (db('"a/b.db"').file, db('"~/b.db"').file) == (tmp_path / "a/b.db", Path.home() / "b.db")
    assert [db(each).url for each in (f'"{URL}"', '"env:SHOP_DB"', '{ file = "secret" }')] == [URL] * 3
    with pytest.raises(ConfigError, match=r"turnwire.toml: db: give a path or a URL"):
        db("5")


@pytest.mark.parametrize(
    ("url", "details"),
    [
        (URL, " shop on db.invalid:5432"),
        ("postgres://ann@a:1,[::1]:2/shop?password=hunter2", " shop on a:1,[::1]:2"),
        ("postgresql:///shop?host=/run/postgresql&password=hunter2", " shop"),
        ("postgresql://ann:hunter2/shop", ""),
        ("postgresql://ann:1/hunter2@db.invalid/shop", ""),
        ("postgresql://hunter2:1?x@db.invalid/shop", ""),
        ("postgresql://db.invalid/shop&password=hunter2", ""),
    ],
)
def test_a_url_is_shown_without_its_password_however_it_is_malformed(url, details):
    config = Config(db=url)
    assert str(config.db) == f"the PostgreSQL database{details}"
    assert "hunter2" not in repr(config)
    assert Target(db=url).flags() == ["--db", "URL"]


@pytest.mark.parametrize(
    "text",
    [
        "mysql://ann:hunter2@db.invalid/shop",
        "postgresql:/ann:hunter2@db.invalid/shop",
        "ann:hunter2@db.invalid/shop",
        "host=db.invalid password=hunter2",
    ],
)
def test_a_servers_address_is_never_taken_for_a_path(text):
    with pytest.raises(ConfigError, match="must begin with postgresql://") as refused:
        Server(Config(), db=text)
    assert "hunter2" not in str(refused.value)


def test_a_suggested_command_names_the_variable(monkeypatch):
    monkeypatch.setenv("SHOP_DB", URL)
    assert Target(db="env:SHOP_DB").flags() == ["--db", "env:SHOP_DB"]
