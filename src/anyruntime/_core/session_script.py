"""What a session's shell is told. Free of I/O.

The shell is an interactive one, as on a terminal, and so survives what would end any other:
`${unset?}`, a fork that fails, or a child that dies of SIGINT. It reads these lines on stdin. Its
own stderr is /dev/null, which takes its prompts and its traces of our lines, and is the stdin of
scripts. A script gets the real stdout and stderr, which wait on other descriptors.

Each turn brings along all that it needs, since a script may unset any variable or function.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from .session_state import PARTS

# BusyBox is given its input as a file. On stdin it takes a read that a signal cuts short for the
# end of its input, and so exits when a job in the background does.
LAUNCH = (
    "sh",
    "-c",
    '[ "$(ulimit -n)" -lt 64 ] 2>&- && { echo "nofile is below 64" >&2; exit 1; }; '
    "bash=$(command -v bash) || bash=${BASH_VERSION:+$BASH}; "
    '[ -n "$BASH_VERSION" ] && exec -a bash "$bash" --norc --noediting -i +H; '
    '[ -n "$bash" ] && exec bash --norc --noediting -i +H; '
    "case $(sh --help 2>&1 <&-) in BusyBox*) [ -r /dev/stdin ] && exec sh -i /dev/stdin; "
    "esac; exec sh -i",
)
BEGUN, ENDED = "begun", "ended"
KILLED = 137

# Each turn's processes inherit its number in `ulimit -m`, which Linux does not enforce.
_FIRST_TURN_KIB = 2**40
# Bash parses a quoted word in quadratic time.
_LONGEST_WORD = 8192

# The trap on SIGUSR2 drops a script. It returns from the function or the file that is running, and
# then a DEBUG trap returns from each of its callers.
# - In the middle of a pipeline, its first command takes on the exit code of what was killed.
# - It returns 0, or each caller would run the user's ERR trap.
# - A caller opens the file of a following `{ ...; } > file` before any trap runs, so -C keeps that
#   from being emptied.
# - Printing a trap to where nothing can be written fails only if there is one, which saves a fork.
# - A folder as stderr takes no trace and, unlike /dev/null, cannot be missing.
_SET_UP_BASH = r"""
set +o history; history -c; shopt -s execfail; unset HISTFILE
trap '{ [[ -z ${BASH_SOURCE-} ]] || {
    [[ ${__anyruntime_saved-} ]] || {
        __anyruntime_saved=($- "") || :
        \trap -p DEBUG >&2 || __anyruntime_saved[1]=$(\trap -p DEBUG)
    }
    \set +ex -CT; \trap "{ [[ -z \${BASH_SOURCE-} ]] || \\return 0; } 2</" DEBUG; \return 0
}; } 2</' USR2
set -- "$@" "${BASH_VERSINFO[0]}.${BASH_VERSINFO[1]}"
"""
# Without a trap on SIGINT, a program that dies of it would take the rest of the script along.
_BEFORE_BASH = r"\shopt -s promptvars; \trap -p INT >&- && \trap : INT"
# From 5.3 on, bash tells of a program's death in a file only if it enters that in an older mode.
_ENTER_OLD_MODE = r': "${BASH_COMPAT:=5.2}"; '
_LEAVE_OLD_MODE = r"[[ $BASH_COMPAT != 5.2 ]] || \unset BASH_COMPAT; "
# The prompts between our lines must run nothing, nor log out. A history would fill with our lines.
_QUIET_BASH = (
    r"\shopt -u promptvars; \unset PROMPT_COMMAND TMOUT || :; "
    r"[[ -o history ]] && \set +o history && \history -c"
)
_AFTER_BASH = (
    f"; __anyruntime_code=$?; {_QUIET_BASH}; :\n",
    # This goes on if an error has made the shell drop the rest of that line.
    "case $? in 0) ;; ",
    # This code means that a fork failed. Bash would make its next builtin wait for the newest job.
    r"254) \disown ${!-} || :; __anyruntime_code=254;; ",
    "*) __anyruntime_code=$?;; esac; ",
    f"{_QUIET_BASH}; ",
)
# After an error inside `$(`, bash 5.2 corrupts its heap at the next quote. This error mends it.
_AFTER_BASH_5_2 = "\\command eval \\) || :\n"
# After `return` in a trap, bash 5.1 believes that it is still in there until it takes a SIGINT.
# The user's trap on that is kept through the pipe of a here-string, as a fork may fail.
_RECOVER_BASH_5_1 = r"""
{ \trap -p INT >>/proc/self/fd/0; IFS= \read -r -d '' __anyruntime_trap; } <<<'' || :
\trap - INT; \kill -INT $$
\eval "${__anyruntime_trap-}"
"""
_RECOVER_BASH = (
    # A `wait` that was cut short leaves SIGCHLD blocked. This error resets the signal mask.
    "\\shift 1 2\n",
    # A signal that came just after a `wait` would cut the next one short. Let it be this one.
    r"\wait $$ || :; \kill -CHLD $$; ",
    r"[[ ${__anyruntime_saved-} ]] && { \trap - DEBUG; ",
    # If -T is off again, a function's `local -` has already put back the options of its caller.
    r'[[ $- != *T* ]] || \set +CT "-${__anyruntime_saved//[^exCThB]/}"; ',
    r'\eval "${__anyruntime_saved[1]}"; \unset __anyruntime_saved; }; ',
)
_LONGEST_MARK = 64


def _quoted(text: str) -> str:
    return "'" + text.replace("'", r"'\''") + "'"


def _escaped(text: bytes) -> str:
    """A word for bash, on one line and in ASCII, so that no prompt or locale bears on it."""
    escaped = text.decode("latin-1").encode("unicode_escape").decode()
    return "$'" + escaped.replace("'", r"\x27") + "'"


def greeting(token: str, *, job_control: bool, notes_fd: int | None, saves_state: bool) -> bytes:
    """Ends turn 0 with the words that `dialect` takes.

    The shell's own stdout becomes `notes_fd`, on which a guest learns how far a script has got.
    With `saves_state`, it writes its folder and its exported variables there as it exits.
    """

    def set_up(shell: Dialect, more: str = "") -> str:
        notes = f'command exec >&{notes_fd} {notes_fd}>&- && set -- "$@" notes' if notes_fd else ""
        on_exit = shell.save_on_exit() if saves_state else ""
        return _quoted(f"""
set +m -- {shell.name}; exec {shell.stdout}>&1 {shell.stderr}>&2
if [ -c /dev/null ]; then exec 2<>/dev/null; else exec 2<<E

E
read -r _ <&2; fi
exec >&2; {notes}
[ -d /proc/self/fd ] && set -- "$@" proc
{more}
{on_exit}
{shell.marks(0, '"$*"')}; set --""")

    bash = set_up(Bash(token), _SET_UP_BASH + ("set -m" if job_control else ""))
    either = f'if [ -n "${{BASH_VERSION-}}" ]; then eval {bash}; else eval {set_up(Sh(token))}; fi'
    return f"{either}\n".encode()


def dialect(token: str, answer: str, saves_state: bool = False) -> Dialect:
    """How to speak to the shell that ended the greeting with this answer."""
    words = answer.split()
    return (Bash if Bash.name in words else Sh)(token, words, saves_state)


def turn_limit(turn: int) -> int:
    """The limit on the resident set, in bytes, that the processes of this turn inherit."""
    return (_FIRST_TURN_KIB + turn) * 1024


@dataclass(frozen=True)
class Dialect(ABC):
    """The lines for one kind of shell. `features` are the words that it answered with."""

    token: str
    features: Collection[str] = ()
    saves_state: bool = False

    name = ""
    stdout = stderr = 0
    interrupt = ""
    """The signal that makes the shell drop its script."""

    @property
    def sends_notes(self) -> bool:
        return "notes" in self.features

    def note(self, turn: int, word: str) -> str:
        """The text that a mark with this word begins with."""
        return f"{self.token}{turn} {word}"

    def save_state(self) -> str:
        """Commands that write what `last_state` reads. They cannot fail, even under `set -e`."""
        exports, folder, end = (self._mark(0, word, 1) for word in PARTS)
        return rf"{{ {exports}; \command export -p; {folder}; \command pwd; {end}; }} || :"

    def save_on_exit(self) -> str:
        """Commands that have the shell save its state as it exits."""
        return f"trap {_quoted(self.save_state())} EXIT"

    def marks(self, turn: int, word: str) -> str:
        return "; ".join(self._mark(turn, word, fd) for fd in (self.stdout, self.stderr))

    def turn(self, turn: int, script: bytes, last_code: int, is_timed: bool, merges: bool) -> bytes:
        """Run a script, with `last_code` in its `$?`, between a mark and two with its exit code."""
        begin = [self._mark(turn, BEGUN, self.stdout)]
        if is_timed and self.sends_notes:
            # This comes second, as the guest may interrupt the shell right after it.
            begin.append(self._mark(turn, BEGUN, 1))
        elif "proc" in self.features and not self.sends_notes:
            # With no guest, the last process id tells old processes from new ones.
            begin = [
                r"IFS= \command read -r __anyruntime_load </proc/loadavg || :",
                self._mark(turn, f'"{BEGUN} ${{__anyruntime_load-}}"', self.stdout),
            ]
        begin.append(f"__anyruntime_status() {{ \\return {last_code}; }}; __anyruntime_status && :")
        number = f"\\command ulimit -S -m {turn_limit(turn) // 1024} || :; "
        end = f"{self.save_state()}; " if self.saves_state else ""
        if self.sends_notes:
            end += self._mark(turn, f'"{ENDED} $__anyruntime_code"', 1) + "; "
        end += self._end(turn, '"$__anyruntime_code"')
        stderr = self.stdout if merges else self.stderr
        return number.encode() + self._run("; ".join(begin), script, stderr) + end.encode()

    def recovery(self, turn: int) -> bytes:
        """A turn of its own, as an interrupted sh forgets the input that it has read ahead."""
        # `jobs` takes the news of what was killed, which would go to the next script's stderr.
        save = f"{self.save_state()}; " if self.saves_state else ""
        return f"\n{self._restore()}\\jobs >&2 || :; {save}{self._end(turn, str(KILLED))}".encode()

    def _end(self, turn: int, code: str) -> str:
        # A program may have made a stream non-blocking. Opened anew, a pipe has flags of its own.
        reopen = "".join(
            f"\\command test -p {path} && \\command exec {fd}>>{path} || :; "
            for fd, path in ((fd, f"/proc/self/fd/{fd}") for fd in (self.stdout, self.stderr))
        )
        return f"{reopen}{self.marks(turn, code)}\n"

    @abstractmethod
    def _mark(self, turn: int, word: str, fd: int) -> str:
        """A command that prints a mark, but has none in its own text."""

    @abstractmethod
    def _run(self, begin: str, script: bytes, stderr: int) -> bytes:
        """Run `begin` and then the script, and keep its exit code in `__anyruntime_code`.

        `set -e` must hold inside the script, but not for its exit code as a whole, which may be
        that of `false && x`. Each shell has a command that `&& :` excuses without reaching into it.
        """

    def _restore(self) -> str:
        """Commands that undo what an interrupt has done to the shell."""
        return ""


class Bash(Dialect):
    name, stdout, stderr, interrupt = "bash", 48, 49, "USR2"
    _FILE = (
        r'\builtin eval "$__anyruntime_begin" && :; '
        r'\builtin eval -- "$__anyruntime_script" <&2 >&48 2>&"${__anyruntime_begin[1]}" '
        r"47<&- 48>&- 49>&- && :"
    )

    @property
    def _version(self) -> str:
        return next((word for word in self.features if "." in word), "")

    def _mark(self, turn: int, word: str, fd: int) -> str:
        return rf"\builtin printf '%s%s %s\n' {self.token[:4]} {self.token[4:]}{turn} {word} >&{fd}"

    def save_on_exit(self) -> str:
        # After an `exit` in a function, the trap still has the script's redirections.
        save = f"{{ {{ {self.save_state()}; }} >&46; }} 2>&- || :"
        return f"exec 46>&1; trap {_quoted(save)} EXIT"

    def _run(self, begin: str, script: bytes, stderr: int) -> bytes:
        # The variables are arrays, which `set -a` does not export.
        starts = range(0, len(script), _LONGEST_WORD)
        *pieces, last = [_escaped(script[at : at + _LONGEST_WORD]) for at in starts] or ["''"]
        lines = [f"__anyruntime_script[{n}]={piece}\n" for n, piece in enumerate(pieces, 1)]
        whole = "".join(f'"${{__anyruntime_script[{n}]}}"' for n in range(1, len(pieces) + 1))
        lines.append(f"__anyruntime_script[0]={whole}{last}; ")
        begin = f"{_BEFORE_BASH}; {begin}"
        if self._version >= "5.3":
            lines.append(_ENTER_OLD_MODE)
            begin = _LEAVE_OLD_MODE + begin
        lines.append(f"__anyruntime_begin[0]={_quoted(begin)}; __anyruntime_begin[1]={stderr}; ")
        # In a file, the shell does not announce jobs, and the trap has something to return from.
        # Before 5.1 this one is on disk, and is kept for when the disk is full.
        folder = "/proc/self/fd" if "proc" in self.features else "/dev/fd"
        lines.append(f"[[ -f /proc/self/fd/47 ]] || \\command exec 47<<<{_quoted(self._FILE)} ")
        lines.append(f"&& \\builtin . {folder}/47 && :")
        lines += [*_AFTER_BASH, _AFTER_BASH_5_2 if self._version == "5.2" else ""]
        return "".join((*lines, r"\unset __anyruntime_script; ")).encode()

    def _restore(self) -> str:
        return (_RECOVER_BASH_5_1 if self._version == "5.1" else "") + "".join(_RECOVER_BASH)


class Sh(Dialect):
    name, stdout, stderr, interrupt = "sh", 6, 7, "INT"

    def _mark(self, turn: int, word: str, fd: int) -> str:
        # It has no quote, so that half of this line, which an interrupt may leave, does no harm.
        return rf"\command echo {self.token[:4]}\{self.token[4:]}{turn} {word} >&{fd}"

    def _run(self, begin: str, script: bytes, stderr: int) -> bytes:
        streams, end = b"<&2 >&6 2>&%d 7>&-" % stderr, self.token[::-1].encode()
        if "proc" in self.features:
            run = b". /proc/self/fd/6 %b 6<<'%b' && :\n%b\n%b" % (streams, end, script, end)
        else:  # Then `set -e` also holds for the script as a whole.
            run = b"eval '%b' %b 6>&-" % (script.replace(b"'", rb"'\''"), streams)
        return b"\\trap - INT; %b; \\command %b\n__anyruntime_code=$?; " % (begin.encode(), run)


class MarkScanner:
    """Cuts one stream into output and marks. A mark is the token, a turn, a word and a newline."""

    def __init__(self, token: str) -> None:
        self._token = token.encode()
        self._held = b""

    def feed(self, data: bytes) -> Iterator[bytes | tuple[str, str]]:
        """What may be the start of a mark is held back until more comes."""
        data, start, token = self._held + data, 0, self._token
        while (at := data.find(token, start)) >= 0:
            after = at + len(token)
            end = data.find(b"\n", after, after + _LONGEST_MARK)
            if end < 0 and len(data) < after + _LONGEST_MARK:
                break
            yield data[start : after if end < 0 else at]
            start = after if end < 0 else end + 1
            if end >= 0:
                turn, _, word = data[after:end].decode(errors="replace").partition(" ")
                yield turn, word
        else:
            tail = range(max(start, len(data) - len(token) + 1), len(data))
            at = next((i for i in tail if token.startswith(data[i:])), len(data))
        self._held = data[at:]
        yield data[start:at]

    def release(self) -> bytes:
        held, self._held = self._held, b""
        return held
