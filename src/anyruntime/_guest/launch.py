"""Starting a program in a session of its own, with default signal handling."""

from __future__ import annotations

import errno
import fcntl
import os
import resource
import termios

from .accelerated import signal

TYPE_CHECKING = False
if TYPE_CHECKING:
    Limits = dict[int, tuple[int, int]]

DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_CATCHABLE = {*range(1, 32)} - {signal.SIGKILL, signal.SIGSTOP}
# Handlers are reset by exec, but an ignored signal would stay ignored.
_IGNORED = [number for number in _CATCHABLE if signal.getsignal(number) == signal.SIG_IGN]
# glibc's posix_spawn makes two system calls for a signal that is not listed, and one for others.
try:
    os.confstr("CS_GNU_LIBC_VERSION")
    _TO_RESET = [*_CATCHABLE, *range(signal.SIGRTMIN, signal.SIGRTMAX + 1)]
except (OSError, ValueError):
    _TO_RESET = _IGNORED


class CannotLimit(Exception):
    """The message is the name of the limit."""


def allow_limits(named: dict[str, list[int]]) -> Limits:
    """Make sure that a child can take these limits, and return them by number."""
    limits = {}
    for name, (soft, hard) in named.items():
        try:
            number = getattr(resource, "RLIMIT_" + name.upper())
            own_soft, own_hard = resource.getrlimit(number)
            if own_hard != resource.RLIM_INFINITY and not 0 <= hard <= own_hard:
                resource.setrlimit(number, (own_soft, hard))
        except (AttributeError, OSError, ValueError):
            raise CannotLimit(name) from None
        limits[number] = (soft, hard)
    return limits


def launch(
    argv: list[str], env: dict[str, str], fds: dict[int, int], pty: bool, limits: Limits
) -> int:
    """Start argv and return its pid. `fds` maps the child's descriptors to ours."""
    program = _locate(argv[0], env.get("PATH", DEFAULT_PATH))
    if hasattr(os, "posix_spawn") and not pty and not limits:
        try:
            return os.posix_spawn(
                program,
                argv,
                env,
                file_actions=[(os.POSIX_SPAWN_DUP2, ours, its) for its, ours in fds.items()],
                setsid=True,
                setsigmask=(),
                setsigdef=_TO_RESET,
            )
        except NotImplementedError:  # A Python built for glibc before 2.26 has no setsid here.
            pass
    return _fork_and_exec(program, argv, env, fds, pty, limits)


def _locate(name: str, path: str) -> str:
    if "/" in name:
        return name
    candidates = [f"{folder.rstrip('/') if folder else '.'}/{name}" for folder in path.split(":")]
    for candidate in candidates:
        if os.access(candidate, os.X_OK) and not os.path.isdir(candidate):
            return candidate
    code = errno.EACCES if any(map(os.path.isfile, candidates)) else errno.ENOENT
    raise OSError(code, os.strerror(code))


def _fork_and_exec(
    program: str,
    argv: list[str],
    env: dict[str, str],
    fds: dict[int, int],
    pty: bool,
    limits: Limits,
) -> int:
    report_reader, report_writer = os.pipe()
    with open(report_reader, "rb") as report:
        try:
            pid = os.fork()
            if pid == 0:
                try:
                    os.setsid()
                    for number in _IGNORED:
                        signal.signal(number, signal.SIG_DFL)
                    for its, ours in fds.items():
                        os.dup2(ours, its)
                    if pty:  # Stdin becomes the controlling terminal of the new session.
                        fcntl.ioctl(0, termios.TIOCSCTTY, 0)
                    for number, limit in limits.items():
                        resource.setrlimit(number, limit)
                    os.execve(program, argv, env)
                except OSError as error:
                    os.write(report_writer, b"%d" % (error.errno or errno.EINVAL))
                finally:
                    os._exit(126)
        finally:
            os.close(report_writer)
        failure = report.read()
    if failure:
        raise OSError(int(failure), os.strerror(int(failure)))
    return pid
