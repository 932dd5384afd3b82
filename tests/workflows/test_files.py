import re
import subprocess
import sys

import pytest

from turnwire_server.config import load_config
from turnwire_server.util.errors import ConfigError

STEP = '[[steps]]\nid = "a"\ntool = "calculator"\n'
AGENT = '[[steps]]\nid = "a"\nprompt = "p"\nagent = '
MISTAKES = {
    "steps = [": "Invalid value",
    "": "steps: Field required",
    f"crn = 1\n{STEP}": "crn: unknown key",
    f"{STEP}arg = 1": "step 'a': arg: unknown key",
    STEP + STEP: "step 'a': an earlier step has this id",
    '[[steps]]\ntool = "calculator"': "step 1: id: Field required",
    '[[steps]]\nid = "a"': "step 'a': give exactly one of tool, agent and fail",
    f'{STEP}prompt = "p"': "step 'a': prompt does not go with tool",
    STEP.replace('"a"', '"a-b"'): "step 'a-b': id: expressions use it as a name",
    STEP.replace('"a"', '"input"'): "already has a meaning",
    STEP.replace('"a"', '"null"'): "already has a meaning",
    f'{STEP}if = "b.text == 1"\n' + STEP.replace('"a"', '"b"'): "step 'a': if: `b.text == 1`: 'b' is not an earlier",
    f'{STEP}args.x = ["${{a.text}}"]': "step 'a': args: `a.text`: 'a' is not an earlier step",
    f'output = "${{a.jsn}}"\n{STEP}': "output: `a.jsn`: a has no 'jsn'",
    f'{STEP}if = "1 +"': "step 'a': if: `1 +`: this is not valid CEL",
    f'{STEP}if = "${{true}}"': "leave out the ${ }",
    f'{STEP}if = "length(input)"': "there is no function 'length'",
    f'{STEP}args.x = "${{input"': "the closing } is missing",
    f"{STEP}args.x = nan": "step 'a': args: Out of range",
    f"{STEP}args.x = 2027-01-01": "step 'a': args.x",
    f'cron = "61 * * * *"\n{STEP}': "cron: bad minute",
    f'cron = "daily"\n{STEP}': "cron: wrong number of fields",
    f'time_zone = "Europe"\n{STEP}': "time_zone: there is no time zone 'Europe'",
    f'tenant = "acme"\n{STEP}': "tenant: no principal belongs to 'acme'",
    f'mcp_servers = ["files"]\n{STEP}': "no MCP server 'files'",
    STEP.replace("calculator", "todo"): "step 'a': tool: nothing in builtin_tools",
    AGENT.replace('"p"', '"@folder:users/${input.id}"') + "{}": "step 'a': prompt: the path of an @file",
    STEP: "step 'a': args: calculator needs expression",
    f'{AGENT}{{ builtin_tools = ["schedule_turn"] }}': "step 'a': builtin_tools: a workflow has no conversation",
    f"{AGENT}{{}}": "step 'a': agent: give it a model",
    f'{AGENT}{{ builtin_tools = ["calc"] }}': "step 'a': agent: builtin_tools.0: Input should be",
    f'{AGENT}{{ workspace = "." }}': "workspace: only an agent in the config",
}


def load(folder, config):
    (folder / "turnwire.toml").write_text(config, encoding="utf-8")
    return load_config(folder / "turnwire.toml").load_workflows()


@pytest.mark.parametrize(("text", "cause"), MISTAKES.items(), ids=range(len(MISTAKES)))
def test_a_mistake_is_reported_with_its_file_step_and_cause(tmp_path, write, text, cause):
    with pytest.raises(ConfigError, match=rf"bad\.toml: .*{re.escape(cause)}"):
        load(tmp_path, write(bad=f'builtin_tools = ["calculator"]\n{text}'))


def test_every_bad_file_is_named(tmp_path, write):
    good = 'name = "same"\nsteps = [{ id = "a", fail = "no" }]'
    with pytest.raises(ConfigError, match=r"(?s)b\.toml: name: .*a\.toml is also called 'same'.*c\.toml"):
        load(tmp_path, write(a=good, b=good, c="?"))
    with pytest.raises(ConfigError, match="missing: No such file"):
        load(tmp_path, 'workflows = ["missing"]')


@pytest.mark.parametrize(
    "save",
    [
        lambda text: "\ufeff" + text,
        lambda text: text.replace("\n", "\r\n"),
        lambda text: "\n \n" + text.replace("\n[", "\n\n\t\n[") + "\n\n",
    ],
    ids=["bom", "crlf", "blank lines"],
)
def test_files_as_people_save_them_load_as_clean_ones_do(tmp_path, save):
    config = (
        '# 설정\nworkflows = ["점검.toml"]\n[agents."상담원"]\nmodel = "a:b"\ninstructions = """\n안녕\n하세요"""\n'
    )
    flow = 'description = "매일"\n[[steps]]\nid = "a"\nagent = "상담원"\nprompt = """\n첫째\n${input[\'둘째\']}"""\n'

    def loaded(save):
        (tmp_path / "점검.toml").write_bytes(save(flow).encode())
        (tmp_path / "turnwire.toml").write_bytes(save(config).encode())
        parsed = load_config(tmp_path / "turnwire.toml")
        return parsed, parsed.load_workflows()

    clean = loaded(str)
    assert clean[1]["점검"].steps[0].prompt == "첫째\n${input['둘째']}"
    assert loaded(save) == clean


def test_a_server_with_no_workflow_does_not_import_cel():
    code = "import sys; from turnwire_server.app import Config, Server; Server(Config()); print('cel' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
