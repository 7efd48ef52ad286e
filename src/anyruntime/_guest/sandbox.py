"""What every call shares: the loop, the harnesses, and the defaults that the first has set."""

from __future__ import annotations

import os
import time

from . import kernel, process_tree
from .children import Children
from .disconnects import DisconnectWatcher
from .door import Door
from .framing import Message
from .harness import Harness
from .launch import DEFAULT_PATH, allow_limits
from .loop import Callback, Loop
from .memory_kills import MemoryKills
from .pipes import TerminalInput
from .ports import Ports
from .process_tree import ProcessTrees
from .resolver import Resolver
from .shell import Shell
from .usage import Cgroup
from .users import Accounts, Identity, NoSuchUser

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .memory_kills import Watch

_SET_BY_ENGINES = {"HOME", "HOSTNAME"}


class Expired(BaseException):
    """A time limit has passed, or the owner has gone. The argument says which."""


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
        self.owner: Harness | None = Harness(self.loop, 0, self._on_gone)
        self.harnesses = {0: self.owner}
        self._last_number = 0
        self.door: Door | None = None
        # The sandbox waits this many seconds for a new owner.
        self.linger: float | None = None
        # The owner leaves these: a sealed text for the next harness, and variables for visitors.
        self.record: str | None = None
        self.visitor_env: dict[str, str] = {}
        self.process_trees = ProcessTrees()
        self.children = Children(self.loop, self.process_trees)
        self.high_oom_score = kernel.HighOomScore()
        self.terminals: dict[int, TerminalInput] = {}
        self.graces: dict[int, Callback] = {}
        self.shells: dict[int, Shell] = {}
        self.ports = Ports(self.loop)
        self.disconnects = DisconnectWatcher(self.loop)
        self.resolver = Resolver(self.loop)
        self.busy_streams: set[int] = set()
        self._idle_timeout: float | None = None
        self._lifetime_ends: float | None = None
        self._inherited_env = _original_environment()

    def configure(self, setup: Message) -> None:
        self._idle_timeout = setup.get("idle_timeout")
        self.set_lifetime(setup.get("lifetime"))
        self.limits = allow_limits(setup.get("ulimits", {}))
        self.cgroup = Cgroup(setup.get("has_own_cgroup", False))
        self.memory_kills = MemoryKills(self.cgroup.kill_counter())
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

    def set_lifetime(self, seconds: float | None) -> None:
        self._lifetime_ends = seconds and time.monotonic() + seconds
        self._end_after("lifetime", seconds)

    def lifetime_left(self) -> float | None:
        return self._lifetime_ends and self._lifetime_ends - time.monotonic()

    def admit(self) -> Harness:
        """Add a harness that has come through the door. It is a visitor until it claims."""
        number = self._last_number = self._last_number + 1
        self.harnesses[number] = Harness(self.loop, number, self._on_gone)
        return self.harnesses[number]

    def set_owner(self, owner: Harness | None) -> None:
        self.owner = owner
        self._end_after("host_gone", None if owner else self.linger)
        self.note_activity()

    def release(self, harness: Harness) -> None:
        """Let go of all that a harness holds. The sandbox ends with its owner unless it lingers."""
        if harness is self.owner:
            if not self.linger:
                raise Expired("host_gone")
            self.set_owner(None)
            self.resolver.stop_asking()
        for abandon in list(harness.on_leaving.values()):
            abandon()
        while harness.ports:
            self.ports.abandon(harness.ports.pop())
        if self.door:
            self.door.recheck()

    def _on_gone(self, harness: Harness) -> None:
        self.release(harness)
        del self.harnesses[harness.number]

    def note_activity(self) -> None:
        if self._idle_timeout is not None:
            is_idle = self.owner and not self.busy_streams
            self._end_after("idle", self._idle_timeout if is_idle else None)

    def _end_after(self, reason: str, delay: float | None) -> None:
        def expire() -> None:
            raise Expired(reason)

        if delay is None:
            self.loop.clear_timer(reason)
        else:
            self.loop.set_timer(reason, delay, expire)

    def watch_memory(self) -> Watch | None:
        """Call this just before a command or a script begins."""
        return self.memory_kills.watch(self._is_quiet()) if self.memory_kills.are_counted else None

    def _is_quiet(self) -> bool:
        """Whether nothing that a command started is running, except shells with no script."""
        children = self.children
        if not (children.on_exit or children.may_have_orphans):
            return True
        idle = {children.leaders[key] for key, shell in self.shells.items() if not shell.is_busy}
        if not idle or len(idle) != len(children.on_exit):
            return False
        for key, shell in self.shells.items():  # A shell with no child gets none between scripts.
            shell.is_childless = (
                shell.is_childless or process_tree.children_of(children.leaders[key]) == set()
            )
        return (
            all(shell.is_childless for shell in self.shells.values())
            and process_tree.children_of(os.getpid()) == idle
        )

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
