"""Prints the public interface of the installed Turnwire as JSON: Python names, protocol, config keys and CLI flags.

`offered` lists what a user's program may rely on. `required` maps each function, config section and command to what
its user must supply. A later version is compatible if it offers no less and requires no more.
"""

import asyncio
import dataclasses
import enum
import inspect
import json
import tempfile
import typing
from inspect import Parameter
from pathlib import Path

import turnwire
import turnwire.testing
import turnwire.v1
from turnwire_server import app, cli, config, evals, plugins

SPECIAL_METHODS = {"__init__", "__call__", "__enter__", "__aenter__", "__iter__", "__aiter__", "__next__", "__anext__"}
# The SDK makes these itself, so their constructors are not public.
MADE_BY_THE_SDK = {"HostedToolset", "Request", "Run", "SyncHostedToolset", "SyncRun", "SyncWatch", "Watch"}

offered = set()
required = {}


def describe_function(path, function):
    """Records each parameter's name and position, and which have no default."""
    offered.add(f"{path} is {'async' if inspect.iscoroutinefunction(function) else 'not async'}")
    required[path] = []
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.name.startswith("_"):
            continue
        if parameter.kind is Parameter.VAR_KEYWORD:
            for options in typing.get_args(parameter.annotation):
                offered.update(f"{path}({name}=)" for name in options.__annotations__)
        elif parameter.kind is Parameter.VAR_POSITIONAL:
            offered.add(f"{path}(*)")
        else:
            if parameter.kind is not Parameter.POSITIONAL_ONLY:
                offered.add(f"{path}({parameter.name}=)")
            if parameter.kind is not Parameter.KEYWORD_ONLY:
                offered.add(f"{path}({parameter.name} at position {position})")
            if parameter.default is Parameter.empty:
                required[path].append(parameter.name)


def describe_class(path, kind):
    """Records the fields and methods that Turnwire's own classes give it."""
    if typing.is_typeddict(kind):
        offered.update(f"{path}[{key}]" for key in kind.__annotations__)
        return
    if issubclass(kind, enum.Enum):
        offered.update(f"{path}.{member.name} = {member.value}" for member in kind)
        return
    offered.update(f"{path} is a {base.__name__}" for base in kind.__mro__ if base.__module__ == "builtins")
    ours = [base for base in kind.__mro__ if base.__module__.startswith("turnwire")]
    for name in {name for base in ours for name in (*vars(base), *inspect.get_annotations(base))}:
        if name.startswith("_") and name not in SPECIAL_METHODS:
            continue
        if name == "__init__" and kind.__name__ in MADE_BY_THE_SDK:
            continue
        offered.add(f"{path}.{name}")
        is_field = dataclasses.is_dataclass(kind) and name in kind.__dataclass_fields__
        if inspect.isfunction(member := getattr(kind, name, None)) and not is_field:
            describe_function(f"{path}.{name}", member)


def describe_names(module, names):
    for name in names:
        path = f"{module.__name__}.{name}"
        value = getattr(module, name)
        offered.add(path)
        if inspect.isclass(value):
            describe_class(path, value)
        elif inspect.isfunction(value):
            describe_function(path, value)


def describe_protocol():
    """Records each name in `turnwire.v1`, each enum value, and each field's number and type."""
    for name in dir(turnwire.v1):
        value = getattr(turnwire.v1, name)
        if name.startswith("_") or inspect.ismodule(value):
            continue
        offered.add(f"turnwire.v1.{name} = {value}" if isinstance(value, int) else f"turnwire.v1.{name}")
        for field in getattr(getattr(value, "DESCRIPTOR", None), "fields", ()):
            offered.add(f"turnwire.v1.{name}.{field.name} = {field.number}, of type {field.type}")


def describe_attributes(path, value):
    """Records the attributes of one of the server's own objects, and of those that it holds."""
    if type(value).__module__.startswith("turnwire_server"):
        for name in dir(value):
            if not name.startswith("_") and not callable(attribute := getattr(value, name)):
                offered.add(f"{path}.{name}")
                describe_attributes(f"{path}.{name}", attribute)
    elif isinstance(value, list | tuple) and value:
        describe_attributes(f"{path}[]", value[0])


def before_model(run, request):
    """This program is its own plugin. The other hooks are given only the protocol's messages."""
    describe_attributes("before_model: request", request)


async def describe_hook_arguments():
    with tempfile.TemporaryDirectory() as folder, turnwire.testing.ScriptedModel(["Done."]) as model:
        file = Path(folder, "turnwire.toml")
        file.write_text(f'plugins = ["__main__"]\n{model.config()}')
        async with (
            app.Server(config.load_config(file), db=Path(folder, "turnwire.db"), listen="127.0.0.1:0") as server,
            turnwire.Client(server.address) as client,
        ):
            await client.ask("Hello", model="scripted:m", builtin_tools=["calculator"])


def describe_config(path, schema, definitions, parents=()):
    """Records each key under `path`, with the types and choices that it takes, from the config's JSON Schema."""
    if (reference := schema.get("$ref")) and reference not in parents:
        describe_config(path, definitions[reference.rpartition("/")[2]], definitions, (*parents, reference))
    choices = schema.get("enum", [schema["const"]] if "const" in schema else [])
    offered.update(f"{path} takes {choice!r}" for choice in choices)
    if "type" in schema and not choices:
        offered.add(f"{path} takes any {schema['type']}")
    if "properties" in schema:
        required[path] = schema.get("required", [])
    parts = [(f"{path}.{key}", part) for key, part in schema.get("properties", {}).items()]
    offered.update(key for key, _ in parts)
    parts += [(path, part) for part in schema.get("anyOf", ())]
    parts += [(f"{path}.*", schema.get("items")), (f"{path}.*", schema.get("additionalProperties"))]
    for part_path, part in parts:
        if isinstance(part, dict):
            describe_config(part_path, part, definitions, parents)


def describe_command(path, command):
    """Records a command's flags, positional arguments and environment variables, and then its subcommands."""
    offered.add(path)
    if command.default_command:
        required[path] = []
        for argument in command.assemble_argument_collection():
            if argument.children:
                continue
            offered.update(f"{path} {name}" for name in argument.names if name.startswith("-"))
            offered.update(f"{path} reads ${name}" for name in argument.parameter.env_var or ())
            if argument.index is not None:
                offered.add(f"{path} takes argument {argument.index + 1}")
            if argument.required:
                required[path].append(argument.name)
    for name in command:
        if not name.startswith("-"):
            describe_command(f"{path} {name}", command[name])


if __name__ == "__main__":
    for package in (turnwire, turnwire.testing, evals):
        describe_names(package, package.__all__)
    describe_names(app, ["Server"])
    describe_names(config, ["load_config"])
    describe_names(plugins, ["Block"])
    offered.update(f"plugin hook {name}" for name in plugins.HOOKS)
    asyncio.run(describe_hook_arguments())
    describe_protocol()
    config_schema = config.Config.model_json_schema()
    describe_config("config", config_schema, config_schema["$defs"])
    describe_command("$ turnwire", cli.app)
    print(json.dumps({"offered": sorted(offered), "required": required}))
