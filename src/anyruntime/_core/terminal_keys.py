"""What an xterm sends when a key is pressed."""

from __future__ import annotations

import re

from .errors import ConfigError, WrongType, suggestion

_ESC = "\x1b"
# A key's sequence holds 1 plus the sum of these.
_MODIFIERS = {"shift": 1, "alt": 2, "ctrl": 4}
_CHARACTERS = {"enter": "\r", "tab": "\t", "escape": _ESC, "space": " ", "backspace": "\x7f"}
_CURSOR_KEYS = {"up": "A", "down": "B", "right": "C", "left": "D", "home": "H", "end": "F"}
_LETTERED = {**_CURSOR_KEYS, "f1": "P", "f2": "Q", "f3": "R", "f4": "S"}
_NUMBERED = {"insert": 2, "delete": 3, "pageup": 5, "pagedown": 6}
_NUMBERED |= {f"f{n}": code for n, code in enumerate((15, 17, 18, 19, 20, 21, 23, 24), 5)}
_ALIASES = {"return": "enter", "esc": "escape", "page-up": "pageup", "page-down": "pagedown"}
_WITH_CTRL = {chr(code + 64).lower(): chr(code) for code in range(32)}
_WITH_CTRL |= {" ": "\0", "/": "\x1f", "?": "\x7f", "\x7f": "\b"}


def key_sequence(key: str, application_cursor: bool) -> str:
    """Return the text for a key such as "ctrl-c". A program may ask for other cursor keys."""
    if not isinstance(key, str):
        raise WrongType(
            f"A key is a name such as 'enter', not {type(key).__name__}. "
            "Pass each key as an argument of its own."
        )
    if len(key) == 1:
        return key
    name, held = key.lower(), set()
    while match := re.fullmatch(r"(shift|alt|ctrl)[-+](.+)", name):
        held.add(match[1])
        name = match[2]
    name = _ALIASES.get(name, name)
    code = 1 + sum(_MODIFIERS[modifier] for modifier in held)
    if name in _NUMBERED:
        return f"{_ESC}[{_NUMBERED[name]}{f';{code}' if held else ''}~"
    if name in _LETTERED:
        plain = "[" if name in _CURSOR_KEYS and not application_cursor else "O"
        return f"{_ESC}{f'[1;{code}' if held else plain}{_LETTERED[name]}"
    if name not in _CHARACTERS and len(name) != 1:
        hint = suggestion(name, [*_CHARACTERS, *_LETTERED, *_NUMBERED])
        raise ConfigError(
            f"There is no key {key[:40]!r}. {hint} Keys combine as in 'ctrl-c'. "
            "To type text, use send()."
        )
    text: str | None = _CHARACTERS.get(name, name)
    if "ctrl" in held:
        text = _WITH_CTRL.get(_CHARACTERS.get(name, name))
    elif "shift" in held:
        is_letter = len(name) == 1 and name.isalpha()
        text = name.upper() if is_letter else f"{_ESC}[Z" if name == "tab" else None
    if text is None:
        raise ConfigError(f"A terminal has no code for {key!r}. Press another key, or use send().")
    return _ESC + text if "alt" in held else text
