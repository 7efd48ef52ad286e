"""Build a seccomp filter that denies what Docker's default profile denies.

The kernel compiles the filter at every start, in a time that grows with its length. So it is a
binary search over ranges of call numbers, and all architectures share the rules at its end.
"""

from __future__ import annotations

import errno
import functools
import os
import struct
from collections.abc import Iterable, Sequence

from .._core.errors import MachineLacks
from . import syscalls

# Instructions of classic BPF, from linux/bpf_common.h.
_LOAD, _AND, _RETURN = 0x20, 0x54, 0x06
_IF_EQUAL, _IF_AT_LEAST, _IF_ANY_BIT = 0x15, 0x35, 0x45
# Verdicts, from linux/seccomp.h.
_ALLOW, _ERRNO, _KILL_PROCESS = 0x7FFF0000, 0x00050000, 0x80000000
# Offsets in `struct seccomp_data`. Of the arguments that are checked, the kernel heeds only the
# low 32 bits, which come first on these machines.
_NUMBER, _ARCHITECTURE, _FIRST_ARGUMENT, _SECOND_ARGUMENT = 0, 4, 16, 24
# The conventions by which a machine's programs call the kernel, by their ids in linux/audit.h.
_ARCHITECTURES = {
    "x86_64": {0x40000003: syscalls.I386, 0xC000003E: syscalls.X86_64},
    "aarch64": {0xC00000B7: syscalls.AARCH64},
}

# CLONE_NEWNS, and those from CLONE_NEWCGROUP to CLONE_NEWNET.
_NEW_NAMESPACES = 0x7E020000
# PER_LINUX and PER_LINUX32, each also with UNAME26, and the value that only asks.
_PERSONALITIES = (0, 0x8, 0x20000, 0x20008, 0xFFFFFFFF)
# TIOCSTI and TIOCLINUX can type into a terminal.
_DENIED_IOCTLS = (0x5412, 0x541C)
# AF_DECnet, AF_ECONET, AF_ATMSVC, AF_IRDA, AF_WANPIPE, AF_ISDN, AF_CAIF, AF_ALG and AF_VSOCK.
_DENIED_FAMILIES = (12, 19, 20, 23, 25, 34, 37, 38, 40)
_FIRST_UNKNOWN_FAMILY = 46
_SYS_SOCKET = 1


@functools.cache
def program(machine: str | None = None) -> bytes:
    """Return the filter for `bwrap --seccomp`. `machine` is as in `uname -m`, and is this one's."""
    machine = machine or os.uname().machine
    if machine not in _ARCHITECTURES:
        raise MachineLacks(
            f"There is no seccomp filter for {machine}, only for {' and '.join(_ARCHITECTURES)}. "
            "Use another backend, such as docker."
        )
    code = _Assembler()
    otherwise = code.add(_RETURN, _KILL_PROCESS)
    allow = code.add(_RETURN, _ALLOW)
    deny = code.add(_RETURN, _ERRNO | errno.EPERM)
    absent = code.add(_RETURN, _ERRNO | errno.ENOSYS)
    rules = dict.fromkeys(syscalls.DENIED, deny) | _special_rules(code, allow, deny, absent)
    searches = {}
    for identifier, column in _ARCHITECTURES[machine].items():
        code.search(_ranges(column, rules, allow, absent))
        if column == syscalls.X86_64:
            code.add(_AND, ~syscalls.X32_BIT & 0xFFFFFFFF)
        searches[identifier] = code.add(_LOAD, _NUMBER)
    for identifier, search in searches.items():
        otherwise = code.jump(_IF_EQUAL, identifier, search, otherwise)
    code.add(_LOAD, _ARCHITECTURE)
    return code.to_bytes()


def _special_rules(code: _Assembler, allow: int, deny: int, absent: int) -> dict[str, int]:
    """Add the rules that look at an argument, and return where each starts."""
    # A filter cannot read the flags of clone3. On ENOSYS, the C library falls back to clone.
    rules = {"clone3": absent}
    code.jump(_IF_ANY_BIT, _NEW_NAMESPACES, deny, allow)
    rules["clone"] = code.add(_LOAD, _FIRST_ARGUMENT)
    code.one_of(_DENIED_IOCTLS, deny, allow)
    rules["ioctl"] = code.add(_LOAD, _SECOND_ARGUMENT)
    code.one_of(_PERSONALITIES, allow, deny)
    rules["personality"] = code.add(_LOAD, _FIRST_ARGUMENT)
    code.jump(_IF_AT_LEAST, _FIRST_UNKNOWN_FAMILY, deny, code.one_of(_DENIED_FAMILIES, deny, allow))
    rules["socket"] = code.add(_LOAD, _FIRST_ARGUMENT)
    # Nor can it read the family in i386's socketcall, which any program could use instead.
    code.jump(_IF_EQUAL, _SYS_SOCKET, absent, allow)
    rules["socketcall"] = code.add(_LOAD, _FIRST_ARGUMENT)
    return rules


def _ranges(column: int, rules: dict[str, int], allow: int, absent: int) -> list[tuple[int, int]]:
    """Divide all call numbers into ranges. Return the first number and the rule of each."""
    known = syscalls.KNOWN[column]
    by_number = {number: allow for numbers in known for number in numbers}
    for name, row in (syscalls.DENIED | syscalls.SPECIAL).items():
        if (number := row[column]) is not None:
            by_number[number] = rules[name]
    if column == syscalls.X86_64:
        by_number |= {number: rules[name] for name, number in syscalls.X32_OWN.items()}
    ranges: list[tuple[int, int]] = []
    for number in range(known[-1].stop + 1):
        rule = by_number.get(number, absent)
        if not ranges or ranges[-1][1] != rule:
            ranges.append((number, rule))
    return ranges


class _Assembler:
    """Writes a program from its end to its start, since BPF can only jump forwards.

    Each method puts code in front of what is there, and returns the label of that code.
    """

    def __init__(self) -> None:
        self._reversed: list[bytes] = []

    def add(self, operation: int, value: int, skip_if_true: int = 0, skip_if_false: int = 0) -> int:
        self._reversed.append(struct.pack("<HBBI", operation, skip_if_true, skip_if_false, value))
        return len(self._reversed)

    def jump(self, test: int, value: int, then: int, otherwise: int) -> int:
        following = len(self._reversed)
        return self.add(test, value, following - then, following - otherwise)

    def one_of(self, values: Iterable[int], then: int, otherwise: int) -> int:
        for value in values:
            otherwise = self.jump(_IF_EQUAL, value, then, otherwise)
        return otherwise

    def search(self, ranges: Sequence[tuple[int, int]]) -> int:
        """Jump to the rule of the range that holds the loaded number."""
        if len(ranges) == 1:
            return ranges[0][1]
        middle = len(ranges) // 2
        upper, lower = self.search(ranges[middle:]), self.search(ranges[:middle])
        return self.jump(_IF_AT_LEAST, ranges[middle][0], upper, lower)

    def to_bytes(self) -> bytes:
        return b"".join(reversed(self._reversed))
