"""`turnwire init`: writes a small working project, from the files in `template/`."""

import shlex
from importlib.resources import files
from pathlib import Path

from turnwire_server.cli.terminal import show
from turnwire_server.util.errors import ConfigError


def init(name: Path, /) -> None:
    """Write a small working project to start from: a config, tools, tests, an eval and a README.

    Parameters
    ----------
    name
        The folder to write in. It is created if need be, and no file in it is replaced.
    """
    templates = files(__name__).joinpath("template").iterdir()
    contents = {_file_name(each.name): each.read_bytes() for each in templates}
    if taken := sorted(file for file in contents if (name / file).exists()):
        raise ConfigError(f"{name} already has {', '.join(taken)}; name a new folder")
    name.mkdir(parents=True, exist_ok=True)
    for file, content in sorted(contents.items()):
        with (name / file).open("xb") as output:
            output.write(content)
        show(f"wrote {name / file}")
    show(f"\nIts tests need no key, and README.md says what comes next:\n\n  cd {shlex.quote(str(name))}")
    show("  pip install pytest\n  pytest")


def _file_name(template: str) -> str:
    """The templates have other names so that Git, pytest and the linters do not take them for this package's own."""
    name = template.removesuffix(".txt")
    return f".{name}" if name == "gitignore" else name
