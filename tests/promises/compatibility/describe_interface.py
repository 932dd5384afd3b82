"""Prints the public interface of the installed Turnwire as JSON: Python names, protocol, config keys and CLI flags.

`offered` maps each thing that a user's program may rely on to the names that the program writes for it. `required` maps
each function, config section and command to what its user must supply.
"""

import dataclasses
import enum
import inspect
import json
import re
import typing
from inspect import Parameter

import turnwire
import turnwire.testing
import turnwire.v1
from turnwire_server import app, cli, config, evals, plugins

SPECIAL_METHODS = {"__init__", "__call__", "__enter__", "__aenter__", "__iter__", "__aiter__", "__next__", "__anext__"}
# A program gets these from Turnwire. It uses their members, and need not name or construct them.
GOT_FROM = {
    "turnwire.ActivityStream": "turnwire.Client.activity()",
    "turnwire.HostedToolset": "turnwire.Client.host()",
    "turnwire.Run": "turnwire.Client.run()",
    "turnwire.SyncActivityStream": "turnwire.SyncClient.activity()",
    "turnwire.SyncHostedToolset": "turnwire.SyncClient.host()",
    "turnwire.SyncRun": "turnwire.SyncClient.run()",
    "turnwire.SyncWatch": "turnwire.SyncClient.watch()",
    "turnwire.Watch": "turnwire.Client.watch()",
    "turnwire.testing.Request": "turnwire.testing.ScriptedModel.requests[]",
    "turnwire_server.evals.Report": "turnwire_server.evals.evaluate()",
    "turnwire_server.evals.ScenarioResult": "turnwire_server.evals.evaluate().scenarios[]",
}

offered = {}
required = {}


def offer(path, fact=""):
    """Records a thing, or a fact about it such as its type."""
    names = [name for name in re.findall(r"[\w-]+", path) if name not in SPECIAL_METHODS]
    offered[f"{path} {fact}".strip()] = names


def describe_function(path, function):
    """Records each parameter's name and position, and which have no default."""
    offer(path, "is async" if inspect.iscoroutinefunction(function) else "is not async")
    required[path] = []
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.name.startswith("_"):
            continue
        if parameter.kind is Parameter.VAR_KEYWORD:
            for options in typing.get_args(parameter.annotation):
                for name in options.__annotations__:
                    offer(f"{path}({name}=)")
        elif parameter.kind is Parameter.VAR_POSITIONAL:
            offer(f"{path}(*)")
        else:
            if parameter.kind is not Parameter.POSITIONAL_ONLY:
                offer(f"{path}({parameter.name}=)")
            if parameter.kind is not Parameter.KEYWORD_ONLY:
                offer(f"{path}({parameter.name})", f"is at position {position}")
            if parameter.default is Parameter.empty:
                required[path].append(parameter.name)


def describe_class(path, kind):
    """Records the fields and methods that Turnwire's own classes give it."""
    if typing.is_typeddict(kind):
        return  # Its keys are recorded with the functions that take them.
    if issubclass(kind, enum.Enum):
        for member in kind:
            offer(f"{path}.{member.name}", f"= {member.value}")
        return
    for base in kind.__mro__:
        if base.__module__ == "builtins":
            offer(path, f"is a {base.__name__}")
    ours = [base for base in kind.__mro__ if base.__module__.startswith("turnwire")]
    for name in {name for base in ours for name in (*vars(base), *inspect.get_annotations(base))}:
        if name.startswith("_") and name not in SPECIAL_METHODS:
            continue
        if name == "__init__" and path in GOT_FROM.values():
            continue
        offer(f"{path}.{name}")
        is_field = dataclasses.is_dataclass(kind) and name in kind.__dataclass_fields__
        if inspect.isfunction(member := getattr(kind, name, None)) and not is_field:
            describe_function(f"{path}.{name}", member)


def describe_names(module, names):
    for name in names:
        path = f"{module.__name__}.{name}"
        value = getattr(module, name)
        offer(path)
        if inspect.isclass(value):
            describe_class(GOT_FROM.get(path, path), value)
        elif inspect.isfunction(value):
            describe_function(path, value)


def describe_protocol():
    """Records each name in `turnwire.v1`, each enum value, and each field's number and type."""
    for name in dir(turnwire.v1):
        value = getattr(turnwire.v1, name)
        if name.startswith("_") or inspect.ismodule(value):
            continue
        offer(f"turnwire.v1.{name}", f"= {value}" if isinstance(value, int) else "")
        for field in getattr(getattr(value, "DESCRIPTOR", None), "fields", ()):
            offer(f"turnwire.v1.{name}.{field.name}", f"= {field.number}, of type {field.type}")


def describe_config(path, schema, definitions, parents=()):
    """Records each key under `path`, with the types and choices that it takes, from the config's JSON Schema."""
    if (reference := schema.get("$ref")) and reference not in parents:
        describe_config(path, definitions[reference.rpartition("/")[2]], definitions, (*parents, reference))
    choices = schema.get("enum", [schema["const"]] if "const" in schema else [])
    for choice in choices:
        offer(f"{path} = {choice!r}")
    if "type" in schema and not choices:
        offer(path, f"takes any {schema['type']}")
    if "properties" in schema:
        required[path] = schema.get("required", [])
    parts = [(f"{path}.{key}", part) for key, part in schema.get("properties", {}).items()]
    for key, _ in parts:
        offer(key)
    parts += [(path, part) for part in schema.get("anyOf", ())]
    parts += [(f"{path}.*", schema.get("items")), (f"{path}.*", schema.get("additionalProperties"))]
    for part_path, part in parts:
        if isinstance(part, dict):
            describe_config(part_path, part, definitions, parents)


def describe_command(path, command):
    """Records a command's flags, positional arguments and environment variables, and then its subcommands."""
    offer(path)
    if command.default_command:
        required[path] = []
        for argument in command.assemble_argument_collection():
            if argument.children:
                continue
            for name in argument.names:
                if name.startswith("-"):
                    offer(f"{path} {name}")
            for name in argument.parameter.env_var or ():
                offer(f"{path} ${name}")
            if argument.index is not None:
                offer(path, f"takes argument {argument.index + 1}")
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
    for hook in plugins.HOOKS:
        offer(f"plugins: {hook}")
    describe_protocol()
    config_schema = config.Config.model_json_schema()
    describe_config("config", config_schema, config_schema["$defs"])
    describe_command("$ turnwire", cli.app)
    print(json.dumps({"offered": offered, "required": required}))
