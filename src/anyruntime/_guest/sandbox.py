"""What every call shares: the loop, the wire, and the defaults that the harness has set."""

from __future__ import annotations

import os
import time
from _socket import socket

from . import kernel
from .children import Children
from .disconnects import DisconnectWatcher
from .framing import Message
from .launch import DEFAULT_PATH, allow_limits
from .loop import Loop
from .pipes import TerminalInput
from .process_tree import ProcessTrees
from .resolver import Resolver
from .shell import Shell
from .users import Accounts, Identity, NoSuchUser
from .wire import Wire

_SET_BY_ENGINES = {"HOME", "HOSTNAME"}


class Expired(BaseException):
    """A time limit of the sandbox has passed. The argument says which."""


def _original_environment() -> dict[str, str]:
    """Python adds LC_CTYPE to its own environment, which commands must not inherit."""
    try:
        with open("/proc/self/environ", "rb") as file:
            entries = os.fsdecode(file.read()).split("\0")
    except OSError:
        return dict(os.environ)
    return {name: value for name, _, value in (e.partition("=") for e in entries) if name}


class Sandbox:
    def __init__(self) -> None:
        self.began = time.time()
        self.loop = Loop()
        self.wire = Wire(self.loop)
        self.process_trees = ProcessTrees()
        self.children = Children(self.loop, self.process_trees)
        self.high_oom_score = kernel.HighOomScore()
        self.terminals: dict[int, TerminalInput] = {}
        self.shells: dict[int, Shell] = {}
        self.listeners: dict[tuple[str, int], socket] = {}
        self.disconnects = DisconnectWatcher(self.loop)
        self.resolver = Resolver(self.loop)
        self.busy_streams: set[int] = set()
        self._idle_timeout: float | None = None
        self._orphan_timeout: float | None = None
        self._inherited_env = _original_environment()

    def configure(self, setup: Message) -> None:
        self._idle_timeout = setup.get("idle_timeout")
        self._orphan_timeout = setup.get("orphan_timeout")
        self.note_harness()
        self._end_after("lifetime", setup.get("lifetime"))
        self.limits = allow_limits(setup.get("ulimits", {}))
        self._accounts = Accounts(setup.get("image_user"))
        self._default_user: str | None = setup.get("user") or setup.get("image_user")
        self._image_env: dict[str, str] = setup.get("image_env", {})
        if setup.get("base_env") is not None:
            own = self._inherited_env.items()
            given_at_start = {name: value for name, value in own if name in _SET_BY_ENGINES}
            self._inherited_env = {"PATH": DEFAULT_PATH, **given_at_start, **setup["base_env"]}
        try:
            self._image_uid: int | None = self._accounts.resolve(setup.get("image_user")).uid
        except NoSuchUser:  # That is no fault if the harness names another default.
            self._image_uid = None
        self._make_workdir(setup["workdir"])

    def own_name(self) -> str:
        return self._accounts.resolve(str(os.getuid())).env.get("USER", "")[:256]

    def note_harness(self) -> None:
        if self._orphan_timeout:
            self._end_after("host_gone", self._orphan_timeout)

    def note_activity(self) -> None:
        if self._idle_timeout is not None:
            self._end_after("idle", None if self.busy_streams else self._idle_timeout)

    def _end_after(self, reason: str, delay: float | None) -> None:
        def expire() -> None:
            raise Expired(reason)

        if delay is None:
            self.loop.clear_timer(reason)
        else:
            self.loop.set_timer(reason, delay, expire)

    def identity(self, user: str | None) -> Identity:
        return self._accounts.resolve(user or self._default_user)

    def environment(self, identity: Identity, extra: dict[str, str]) -> dict[str, str]:
        env = {**self._inherited_env, **identity.env}
        # A HOME that the image sets is meant for the image's user alone.
        if identity.uid == self._image_uid:
            env.update(self._image_env)
        env.update(extra)
        return env

    def _make_workdir(self, workdir: str) -> None:
        owner = self.identity(None)
        if not os.path.isdir(workdir):
            os.makedirs(workdir)
            if owner.uid != os.getuid():
                os.chown(workdir, owner.uid, owner.gid)
