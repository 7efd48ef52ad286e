"""What a job and a live process have in common."""

from __future__ import annotations

import asyncio
import re

from ..._channel.call import CANCEL_WAIT
from .. import CommandRequest
from ..errors import ConfigError
from ..utils import uninterrupted
from ._helper import Helper, Identity, Reply, new_token
from ._lanes import Value

# What bash cannot export as given: these, and names that are not identifiers.
_SPECIAL_IN_BASH = re.compile(
    r"_|BASH(?!_ENV$).*|SHELLOPTS|SHLVL|E?UID|PPID|GROUPS|S?RANDOM|SECONDS|EPOCH(SECONDS|REALTIME)"
    r"|LINENO|FUNCNAME|DIRSTACK|HISTCMD|OPTIND|PIPESTATUS|COMP_WORDBREAKS|POSIXLY_CORRECT"
)


class Command:
    def __init__(self, helper: Helper, identity: Identity, request: CommandRequest) -> None:
        self.helper, self.sandbox = helper, helper.sandbox
        self.identity, self.request = identity, request
        self.token = new_token()
        # Even, as those that serve the command carry the next. The channel's guest uses 2**62 up.
        self.tag = 2**61 + 2 * int(self.token[:14], 16)

    def arguments(self) -> dict[str, Value]:
        request = self.request
        env = {"PWD": request.cwd, **self.identity.env, **request.env}
        argv = list(request.argv)
        odd = [
            name
            for name in env
            if not (name.isascii() and name.isidentifier()) or _SPECIAL_IN_BASH.fullmatch(name)
        ]
        if odd:
            argv = [self.helper.program("env"), "-S", self._renaming(odd, env), *argv]
        variables = [f"{name}={value}" for name, value in env.items()]
        return {"tag": self.tag, "cwd": request.cwd, "argv": argv, "variables": variables}

    def _renaming(self, odd: list[str], env: dict[str, str]) -> str:
        """`env -S` takes each value from a variable, so that none is on its command line."""
        if "split_strings" not in self.helper.abilities or "=" in self.request.argv[0]:
            raise ConfigError(
                f"On Prime, setting the variable {odd[0]!r} takes coreutils 8.30 or newer in the "
                "image, and a program with no '=' in its name. Rename the variable."
            )
        unset, settings = [], []
        for number, name in enumerate(odd):
            env[carrier := f"ANYRUNTIME_{number}"] = env.pop(name)
            quoted = name.replace("\\", "\\\\").replace("'", "\\'")
            unset.append(f"-u {carrier}")
            settings.append(f"'{quoted}'=${{{carrier}}}")
        return " ".join((*unset, "--", *settings))

    async def signal(self, verb: str, **more: Value) -> Reply:
        """As root where possible, to reach what the command started through sudo."""
        arguments: dict[str, Value] = {
            "tag": self.tag,
            "subject": self.token,
            "owner": self.identity.uid,
            **more,
        }
        return await self.helper.ask(self.helper.controller, verb, arguments)

    async def abandon(self) -> None:
        """Kill it for a caller who is leaving, and who should not wait long for that."""
        if not self.sandbox.ended:
            killing = self.sandbox.background.start(self.signal("kill_command"))
            await uninterrupted(asyncio.wait([killing], timeout=CANCEL_WAIT))

    def exit_code(self, word: str) -> int | None:
        return int(word) if word.isdecimal() and len(word) <= 3 and int(word) <= 255 else None
