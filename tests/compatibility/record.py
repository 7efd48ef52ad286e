"""The record of the released API, and the rules for what may change.

At a release, run `python -m tests.compatibility.record` to add what is new to `released.txt`.
"""

import ast
import json
import subprocess
import sys
from pathlib import Path

RECORD = Path(__file__).with_name("released.txt")
HEADER = """\
# The released API, which may grow but not shrink. `python -m tests.compatibility.record` writes it.
# Names in Python are relative to `anyruntime`. A class also has all that its first base has.
"""


def current():
    command = [sys.executable, str(Path(__file__).with_name("surface.py"))]
    return json.loads(subprocess.check_output(command))


def inherited(facts, name):
    """Return the facts of the class's first base, under the class's own name."""
    kind, base, *_ = *facts[name].split(), "", ""
    if kind != "class" or base not in facts:
        return {}
    own = {key: fact for key, fact in facts.items() if key.startswith((f"{base}.", f"{base} "))}
    of_base = inherited(facts, base) | own
    return {name + key.removeprefix(base): fact for key, fact in of_base.items()}


def dumps(facts):
    implied = {item for name in facts for item in inherited(facts, name).items()}
    return HEADER + "".join(f"{key}: {fact}\n" for key, fact in sorted(facts.items() - implied))


def loads(text):
    facts = dict(line.split(": ", 1) for line in text.splitlines() if not line.startswith("#"))
    return {key: fact for name in facts for key, fact in inherited(facts, name).items()} | facts


def breaks(released, now):
    """Return a line for each change that could break a program written for the release."""
    return [
        f"{key} was `{old}`, and is " + (f"`{now[key]}`" if key in now else "gone")
        for key, old in sorted(released.items())
        if key not in now or not is_compatible(key, old, now[key])
    ]


def is_compatible(key, old, new):
    if old in (new, "exists"):
        return True
    (old_kind, *old_words), (new_kind, *new_words) = old.split(), new.split()
    if old_kind == new_kind and old_kind in ("class", "keys"):
        return set(old_words) <= set(new_words)
    if old_kind == new_kind == "only":
        return set(new_words) <= set(old_words)
    if old in ("option", "option=..."):
        return new.startswith(old.rstrip("."))
    # An override of a hook takes exactly the parameters that the hook had.
    is_hook = "._" in key and not key.endswith("__")
    is_same_kind = old.partition("(")[0] == new.partition("(")[0]
    return "def(" in old and is_same_kind and not is_hook and takes_the_same_calls(old, new)


def parameters(fact):
    """Return the positional names, the keyword names, the defaults and the starred kinds."""
    args = ast.parse(f"def f{fact[fact.index('(') :]}: pass").body[0].args
    positional = [arg.arg for arg in (*args.posonlyargs, *args.args)]
    defaults = dict(zip(reversed(positional), reversed(args.defaults), strict=False))
    defaults |= {arg.arg: d for arg, d in zip(args.kwonlyargs, args.kw_defaults, strict=True) if d}
    keywords = {arg.arg for arg in (*args.args, *args.kwonlyargs)}
    starred = {kind for kind in ("vararg", "kwarg") if getattr(args, kind)}
    return positional, keywords, {name: ast.unparse(d) for name, d in defaults.items()}, starred


def takes_the_same_calls(old, new):
    old_positional, old_keywords, old_defaults, old_starred = parameters(old)
    positional, keywords, defaults, starred = parameters(new)
    added = {*positional, *keywords} - {*old_positional, *old_keywords}
    return (
        positional[: len(old_positional)] == old_positional
        and old_keywords <= keywords
        and old_starred <= starred
        and {*added, *old_defaults} <= defaults.keys()
        and all(value in ("...", defaults[name]) for name, value in old_defaults.items())
    )


def main():
    facts = current()
    if RECORD.exists() and (broken := breaks(loads(RECORD.read_text()), facts)):
        advice = "To make these changes on purpose, first delete their lines from the record."
        sys.exit("\n".join([*broken, advice]))
    RECORD.write_text(dumps(facts))


if __name__ == "__main__":
    main()
