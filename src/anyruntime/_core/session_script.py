"""What a session's shell is told, and how its marks are found in its output. Free of I/O.

The shell reads these lines on stdin. Its own stdout and stderr lead nowhere, which loses its
prompts and its traces of our lines. A script gets the real ones, which wait on other descriptors.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass

# An interactive shell survives errors that end any other, such as `${unset?}` or `$(if)`. Given
# a file to read, bash is one without prompts. BusyBox needs the file too: on stdin it takes a read
# that a signal cuts short for the end of its input, and so exits when a job in the background does.
LAUNCH = (
    "sh",
    "-c",
    '[ "$(ulimit -n)" -lt 64 ] 2>/dev/null && { echo "nofile is below 64" >&2; exit 1; }; '
    "command -v bash >/dev/null 2>&1 && exec bash --norc --noediting -i +H /dev/stdin; "
    "case $(sh --help 2>&1 </dev/null) in BusyBox*) [ -r /dev/stdin ] && exec sh -i /dev/stdin; "
    "esac; exec sh -i",
)
BEGUN = "begun"

# Each turn's processes inherit its number in `ulimit -m`, which Linux does not enforce.
_FIRST_TURN_KIB = 2**40
_LONGEST_MARK = 64
_SETS_ERREXIT = re.compile(rb"\bset +-[a-z]{0,20}e|errexit")
_HEREDOC = re.compile(rb"""(?<!<)<<-? ?["'\\]?([^\s"'<>;|&()]+)""")

# Bash parses a long quoted word in quadratic time, so a script is read as data. 3.2 has no -N.
# SIGINT would end this bash, and it goes on with a script whose child was killed. So a trap
# returns from the function or the file that is running, and then from each of its callers. It
# returns 0, or each caller would run the user's ERR trap. A caller opens the file of a following
# `{ ...; } > file` before any trap runs, so -C keeps that from being emptied.
_SET_UP_BASH = """
exec 48>&1 49>&2 >/dev/null 2>&1
set +o history; shopt -s execfail; unset HISTFILE PROMPT_COMMAND TMOUT; BASH_ARGV0=bash
__anyruntime_read() {
    local LC_ALL=C IFS= TMOUT=
    builtin read -r -N "$1" __anyruntime_script || builtin read -r -d '' -n "$1" __anyruntime_script
    export -n __anyruntime_script
}
__anyruntime_unwind='{ (( ${#BASH_SOURCE[@]} < 2 )) || return 0; } 2>/dev/null'
trap '{ (( ${#BASH_SOURCE[@]} < 2 )) || [[ ${FUNCNAME-} == __anyruntime_read ]] || {
    [[ $__anyruntime_flags ]] || __anyruntime_flags=$- __anyruntime_traps=$(trap -p ERR DEBUG)
    set +ex -CT; trap - ERR; trap "$__anyruntime_unwind" DEBUG; return 0
}; } 2>/dev/null' USR2
"""
# After an error inside `$(`, bash 5.2 corrupts its heap at the next quote. A plain error mends it.
_RESET_PARSER = r"\command eval \) || :"
# If -T is off again, a function's `local -` has already put back the options of its caller.
_RECOVER_BASH = (
    "[[ $__anyruntime_flags ]] && { trap - DEBUG; "
    '[[ $- != *T* ]] || set +CT "-${__anyruntime_flags//[^exCThB]/}"; '
    'eval "$__anyruntime_traps"; }; '
    "__anyruntime_flags=; "
)


def _quoted(text: bytes) -> bytes:
    return b"'%b'" % text.replace(b"'", b"'\\''")


def greeting(token: str) -> bytes:
    """Ends turn 0 with the word "bash" or "sh"."""
    return f"""
set +m; __anyruntime_code=0 __anyruntime_flags=
__anyruntime_status() {{ return "$__anyruntime_code"; }}
if [ -n "${{BASH_VERSION-}}" ] && [ "$0" != sh ]; then
    eval {_quoted(_SET_UP_BASH.encode()).decode()}
    {BASH.marks(token, 0, "bash")}
else
    exec 6>&1 7>&2 >/dev/null 2>&1
    eval "{SH.marks(token, 0, "sh")}"
fi
""".encode()


def with_errexit_in_mind(script: bytes, options: str) -> bytes:
    """`set -e` lets `false && x` pass, but not an `eval` that ends with it. So another line
    follows, unless the script would swallow it. `options` is the shell's `$-`.
    """
    if "e" not in options and not _SETS_ERREXIT.search(script):
        return script
    lines = {line.lstrip(b"\t") for line in script.split(b"\n")}
    if script.rstrip().endswith((b"&&", b"|", b"()")) or {*_HEREDOC.findall(script)} - lines:
        return script
    return script + b"\n\n{ __anyruntime_last=$?; } 2>/dev/null"


def spared_below(turn: int) -> int:
    """In bytes. A process whose limit on its resident set is lower is from an earlier turn."""
    return (_FIRST_TURN_KIB + turn) * 1024


@dataclass(frozen=True)
class Dialect:
    stdout: int
    stderr: int
    interrupt: str
    """The signal that makes the shell drop its script."""

    def marks(self, token: str, turn: int, word: str) -> str:
        return "; ".join(self._mark(token, turn, word, fd) for fd in (self.stdout, self.stderr))

    def _mark(self, token: str, turn: int, word: str, fd: int) -> str:
        # Split by quotes, so that a trace of this line is no mark.
        return f"\\command echo {token[:4]}''{token[4:]}{turn} {word} >&{fd}"

    def turn(self, token: str, turn: int, script: bytes) -> bytes:
        out, err = self.stdout, self.stderr
        begin = f"{self._mark(token, turn, BEGUN, out)}; __anyruntime_status && :; "
        streams = f"</dev/null >&{out} 2>&{err} {out}>&- {err}>&-"
        if self is BASH:
            # As a file, which the trap can return from.
            file = f'{begin}\\builtin eval -- "$__anyruntime_script" {streams} 47<&-'.encode()
            # The space is for an empty script, as older versions take 0 for no limit.
            lines = b"__anyruntime_read %d\n %b" % (len(script) + 1, script)
            lines += b"\\. /dev/fd/47 47<<<%b" % _quoted(file)
        else:
            lines = b"\\trap - INT; %b\\command eval %b " % (begin.encode(), _quoted(script))
            lines += streams.encode()
        number = f"\\command ulimit -S -m {_FIRST_TURN_KIB + turn} || :; "
        marks = self.marks(token, turn, '"$__anyruntime_code $-"')
        status = "__anyruntime_code=${__anyruntime_last:-$?} __anyruntime_last="
        end = f"\n{status}; {_RESET_PARSER if self is BASH else ''}\n{marks}\n"
        return number.encode() + lines + end.encode()

    def recovery(self, token: str, turn: int) -> bytes:
        """A turn of its own, as an interrupted sh forgets the input that it has read ahead."""
        restore = _RECOVER_BASH if self is BASH else ""
        # `jobs` takes the news of what was killed, which would go to the next script's stderr.
        marks = self.marks(token, turn, "137")
        status = "__anyruntime_code=137 __anyruntime_last="
        return f"\n{restore}jobs; {status}; {marks}\n".encode()


BASH = Dialect(stdout=48, stderr=49, interrupt="USR2")
SH = Dialect(stdout=6, stderr=7, interrupt="INT")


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
