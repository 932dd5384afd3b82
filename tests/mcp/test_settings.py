import json

import pytest

from turnwire_server.errors import ConfigError
from turnwire_server.tools.mcp.settings import load_mcp_file


@pytest.fixture
def load(tmp_path):
    def load(content):
        text = content if isinstance(content, str) else json.dumps({"mcpServers": content})
        (tmp_path / "mcp.json").write_bytes(text.encode())
        return load_mcp_file(tmp_path / "mcp.json")

    return load


def test_another_programs_file_is_read_as_it_is(load, tmp_path, monkeypatch):
    monkeypatch.setenv("TOKEN", "s3cret")
    servers = load(
        {
            "files": {
                "type": "stdio",
                "command": "npx",
                "args": ["--port", 8080, "${UNSET_FOLDER:-docs}", "$TOKEN"],
                "env": {"KEY": "${env:TOKEN}", "DEBUG": True, "EMPTY": ""},
                "cwd": "work",
                "autoApprove": ["${UNSET_FOLDER}"],
                "disabled": False,
                "url": None,
            },
            "remote": {"serverUrl": "http://127.0.0.1/mcp", "headers": {"Authorization": "Bearer ${TOKEN}"}},
            "off": {"type": "sse", "url": "${UNSET_URL}", "disabled": True},
        }
    )
    files, remote = servers.values()
    assert (files.args, files.cwd) == (("--port", "8080", "docs", "$TOKEN"), tmp_path / "work")
    environment = {name: value.get_secret_value() for name, value in files.env.items()}
    assert environment == {"KEY": "s3cret", "DEBUG": "true", "EMPTY": ""}
    assert remote.address == "http://127.0.0.1/mcp"
    assert remote.headers["Authorization"].get_secret_value() == "Bearer s3cret"
    assert "s3cret" not in repr(servers)


def test_a_bom_crlf_and_blank_lines_change_nothing(load):
    text = json.dumps({"servers": {"파일": {"command": "npx", "args": ["문서"]}}}, indent=2, ensure_ascii=False)
    assert load("\ufeff" + text.replace("\n", "\r\n\r\n")) == load(text)
    assert load(text)["파일"].args == ("문서",)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{\n"mcpServers": {,}}', "line 2: this is not valid JSON"),
        ("[]", 'expected an object such as {"mcpServers"'),
        ({"a": "npx"}, "server 'a': expected an object"),
        ({"a": {"command": "npx", "disabled": "later"}}, "server 'a': disabled: "),
        ({"a": {"comand": "npx"}}, "server 'a': give either `command` or `url`"),
        ({"a": {"command": "npx", "url": "http://127.0.0.1"}}, "server 'a': give either"),
        ({"a": {"command": "npx", "args": "-y"}}, "server 'a': args: "),
        ({"a": {"command": "npx", "env": {"K": "${UNSET_KEY}"}}}, "'a': env: the environment variable UNSET_KEY is"),
        ({"a": {"command": "npx", "env": {"K": "env:UNSET_KEY"}}}, "'a': env.K: the environment variable UNSET_KEY"),
        ({"a": {"url": "127.0.0.1/?key=s3cret"}}, "server 'a': url: this is not an http"),
        ({"a": {"url": "http://[::1/?key=s3cret"}}, "server 'a': url: "),
        ({"a": {"url": "http://127.0.0.1", "headers": {"K": "s3cret\nX: 1"}}}, "server 'a': headers: 'K' has a"),
        ({"a": {"url": "http://127.0.0.1", "type": "sse"}}, "server 'a': the old SSE transport"),
    ],
)
def test_a_mistake_names_file_server_and_cause(load, content, message):
    with pytest.raises(ConfigError, match=r"mcp\.json: ") as error:
        load(content)
    assert message in str(error.value) and "s3cret" not in str(error.value)
