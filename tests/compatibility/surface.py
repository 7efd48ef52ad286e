"""Describes the public API of the installed anyruntime, as one fact for each name.

It registers a backend and runs the command line, so give it a process of its own.
"""

import ast
import enum
import inspect
import io
import json
import os
import re
import runpy
import sys
import tempfile
import textwrap
from contextlib import redirect_stdout, suppress
from importlib import import_module
from pathlib import Path
from typing import get_origin
from unittest import mock

import anyruntime as ar
from anyruntime.backends import owner_labels

# These are public despite their underscores, as docs/writing-a-backend.md promises.
HOOKS = {
    "Runtime": """_start _stop _alive _spawn _run _start_job _read _write _upload _download _expose
        _expose_publicly _reach_host _set_network _services _keeps_sandboxes_apart _check_available
        _check_tools _platform_url _list _remove _snapshot _list_snapshots _remove_snapshot
        _narrow""",
    "ChannelRuntime": """_connect _destroy _inspect_exit _memory_is_full _set_route
        _taking_snapshot _changed_mount _check_programs_run""",
    "OwnedResource": "_delete _is_transient _was_refused",
    "MessageLink": "_send _release _note_stderr",
    "SharedClient": "_open _close _stop_sharing",
    "Process": "_write _resize _interrupt _allows_job_control",
}
PROTOCOLS = {"__enter__", "__exit__", "__aenter__", "__aexit__"}
# Only the library makes these, so their constructors are not part of the API.
RECEIVED = re.compile(r"Job|Session|mcp\.\w+|testing\.Check|sync\.(?!Pool)\w+")
JSON_COMMANDS = (
    *("probe example", "matrix", "ls example", "gc example", "snapshots ls example"),
    *("cache", "cache prune --all --dry-run"),
)


def describe():
    """Return the facts by name. Names in Python are relative to `anyruntime`."""
    checks = {f"check {check.name}": "exists" for check in ar.testing.CHECKS}
    backends = {f"backend {name}": "exists" for name in ar.backend_names()}
    return {**python_facts(), **backends, **checks, **command_facts(), **json_facts()}


def public_modules():
    root = Path(ar.__file__).parent
    for path in sorted(root.rglob("*.py"), key=lambda path: path.parent.parts):
        parts = path.relative_to(root).with_suffix("").parts
        parts = parts[:-1] if parts[-1] == "__init__" else parts
        if not any(part.startswith("_") for part in parts):
            yield ".".join(parts), path


def exported(module):
    """Return the names that `import *` brings."""
    return getattr(module, "__all__", [name for name in vars(module) if name[0].isalpha()])


def python_facts():
    facts, objects = {}, {}
    for module_name, path in sorted(public_modules()):
        if module_name.startswith("adapters"):  # Each needs its framework, so it is only read.
            listed = re.search(r"^__all__ = (\[.*?\])", path.read_text(), re.M | re.S)
            for name in ast.literal_eval(listed[1]) if listed else ():
                facts[f"{module_name}.{name}"] = "exists"
            continue
        module = import_module(f"anyruntime.{module_name}".rstrip("."))
        for name in exported(module):
            objects[f"{module_name}.{name}".lstrip(".")] = getattr(module, name)
    class_names = {}
    for name, value in objects.items():
        if not inspect.isclass(value):
            facts[name] = signature(value) if is_function(value) else "exists"
        elif class_names.setdefault(value, name) != name:
            facts[name] = f"same as {class_names[value]}"
    for cls, name in class_names.items():
        facts |= class_facts(cls, name, class_names)
    return facts


def is_function(value):
    return callable(value) and not get_origin(value)  # An alias of a type is callable too.


def is_ours(cls):
    return cls.__module__.partition(".")[0] == "anyruntime"


def class_facts(cls, name, class_names):
    foreign = [b for b in cls.__mro__ if b.__module__ == "builtins" or b.__name__ == "BaseModel"]
    bases = [class_names[base] for base in cls.__mro__[1:] if base in class_names]
    bases += [base.__name__ for base in foreign if base not in (object, BaseException)]
    facts = {name: " ".join(["class", *bases])}
    if issubclass(cls, enum.Enum):
        return facts | {f"{name}.{member.name}": f"value {member.value!r}" for member in cls}
    options = getattr(cls, "model_fields", {})
    for member in members(cls):
        value = inspect.getattr_static(cls, member, None)
        is_method = isinstance(value, classmethod | staticmethod) or inspect.isfunction(value)
        is_described = is_method and member not in PROTOCOLS
        facts[f"{name}.{member}"] = signature(getattr(cls, member)) if is_described else "exists"
    for option, field in options.items():
        facts[f"{name}.{option}"] = "option" if field.is_required() else f"option={shown(field)}"
    if inspect.isfunction(cls.__init__) and not RECEIVED.fullmatch(name):
        # Some configs take their leading options by position.
        leading = ", ".join(f"{option}=..." for option in options)
        facts[f"{name}.__init__"] = signature(cls.__init__).replace("*leading", leading)
    required = {*getattr(cls, "__abstractmethods__", ())}
    required |= {option for option, field in options.items() if field.is_required()}
    if options or hasattr(cls, "__abstractmethods__"):
        facts[f"{name} requires"] = " ".join(["only", *sorted(required)])
    return facts


def members(cls):
    """Return the public members that our own classes give it, with those set on an instance."""
    found = set()
    for base in filter(is_ours, cls.__mro__):
        found |= {*vars(base), *inspect.get_annotations(base)}
        for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(base)))):
            match node:
                case ast.Attribute(value=ast.Name(id="self"), ctx=ast.Store()):
                    found.add(node.attr)
    hooks = [HOOKS.get(base.__name__, "").split() for base in cls.__mro__]
    stable = PROTOCOLS.union(*hooks)
    return {name for name in found if name in stable or not name.startswith(("_", "model_"))}


def shown(parameter):
    """Return a default as source code. Only plain values are compared, and "..." is any other."""
    default = parameter.default
    is_plain = isinstance(default, str | bytes | int | float | None) or default == ()
    return repr(default) if is_plain else "..."


class Source(str):
    __repr__ = str.__str__


def signature(function):
    parameters = [
        p.replace(annotation=p.empty, default=p.empty if p.default is p.empty else Source(shown(p)))
        for p in inspect.signature(function).parameters.values()
        if p.name != "self" and not p.name.startswith("_")
    ]
    kind = "async def" if inspect.iscoroutinefunction(function) else "def"
    return f"{kind}{inspect.Signature(parameters)}"


def runtime(*words):
    """Run the command line, and return what it prints."""
    patch = mock.patch.object(sys, "argv", ["runtime", *words])
    with patch, redirect_stdout(io.StringIO()) as output, suppress(SystemExit):
        runpy.run_module("anyruntime", run_name="__main__")
    return output.getvalue()


def command_facts(*words):
    name, text = " ".join(["runtime", *words]), runtime(*words, "--help")
    options, _, commands = text.partition("\nOptions:\n")[2].partition("\nCommands:\n")
    facts = {name: "exists"}
    for flags, value in re.findall(r"^  ((?:-[\w-]+(?:, )?)+)( \S)?", options, re.M):
        for flag in {*flags.split(", ")} - ({"-h", "--help"} if words else set()):
            facts[f"{name} {flag}"] = "takes a value" if value else "switch"
    for command in re.findall(r"^  (\w\S*)", commands, re.M):
        facts |= command_facts(*words, command)
    return facts


class Example(ar.SubprocessRuntime):
    """It starts nothing, and has one of everything that a command can list."""

    async def _start(self):
        raise ar.StartFailed("It is only an example.")

    async def _list(self):
        labels = owner_labels("example")
        owner = {**json.loads(labels["anyruntime.owner"]), "pid": 2**31 - 1}
        labels["anyruntime.owner"] = json.dumps(owner)
        return [ar.SandboxInfo(type="example", id="a", name="a", created=0, labels=labels)]

    async def _remove(self, sandbox):
        pass

    async def _list_snapshots(self):
        return [ar.Snapshot(self, id="a", created=0, source="a")]


def json_facts():
    ar.register_backend("example", Example)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["ANYRUNTIME_CACHE_DIR"] = folder
        cache = json.loads(runtime("cache", "--json"))
        (entry := Path(cache["path"], "wheel", "0" * 32)).mkdir(parents=True)
        manifest = {"format": cache["format"], "label": "a", "facts": {}, "sizes": {}}
        (entry / "entry.json").write_text(json.dumps(manifest))
        facts = {}
        for command in JSON_COMMANDS:
            name = re.sub(r" example| --.*", "", command)
            facts |= key_facts(f"json {name} ", json.loads(runtime(*command.split(), "--json")))
        return facts


def key_facts(path, value):
    if isinstance(value, list):
        return key_facts(f"{path}[]", value[0])
    if not isinstance(value, dict) or path.endswith(".labels"):
        return {}
    facts = {path.strip(): " ".join(["keys", *sorted(value)])}
    for key in value:
        facts |= key_facts(f"{path}.{key}", value[key])
    return facts


if __name__ == "__main__":
    print(json.dumps(describe()))
