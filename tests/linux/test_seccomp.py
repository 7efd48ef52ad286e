import errno
import json
import os
import re
import struct
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import anyruntime as ar
from anyruntime._core.errors import MachineLacks
from anyruntime._linux import seccomp, syscalls

from ..support.specs import DOCKER
from .sandbox import needs_bwrap, output_of

X32 = 0x40000000
# The machine, the id that the kernel reports, the column of the table, and the header.
CONVENTIONS = {
    "x86_64": ("x86_64", 0xC000003E, syscalls.X86_64, "unistd_64.h"),
    "i386": ("x86_64", 0x40000003, syscalls.I386, "unistd_32.h"),
    "aarch64": ("aarch64", 0xC00000B7, syscalls.AARCH64, "asm-generic/unistd.h"),
}
VERDICTS = {
    0x7FFF0000: "allow",
    0x50000 | errno.EPERM: "EPERM",
    0x50000 | errno.ENOSYS: "ENOSYS",
    0x80000000: "kill",
}
TABLE = syscalls.DENIED | syscalls.SPECIAL
NAMESPACES = (0x20000, 0x2000000, 0x4000000, 0x8000000, 0x10000000, 0x20000000, 0x40000000)
PERSONALITIES = (0, 8, 0x20000, 0x20008, 0xFFFFFFFF)
RARE_FAMILIES = (12, 19, 20, 23, 25, 34, 37, 38)
AF_VSOCK, TIOCSTI, TIOCLINUX = 40, 0x5412, 0x541C
REPLACED_ON_X32 = (
    *(13, 15, 16, 19, 20, 45, 46, 47, 54, 55, 59, 101, 127, 128, 129, 131, 205, 206, 209, 211),
    *(214, 215, 222, 244, 247, 273, 274, 278, 295, 296, 297, 299, 307, 310, 311, 322, 327, 328),
)
ARGUMENTS = {
    "clone": [(1 << bit, 0) for bit in range(32)],
    "ioctl": [(0, request) for request in range(0x5410, 0x5420)],
    "personality": [(value, 0) for value in (*PERSONALITIES, *(1 << bit for bit in range(32)))],
    "socket": [(family, 0) for family in range(50)],
    "socketcall": [(call, 0) for call in range(21)],
}

every_convention = pytest.mark.parametrize("convention", CONVENTIONS)
on_x86_64 = pytest.mark.skipif(os.uname().machine != "x86_64", reason="needs x86_64")


def interpret(machine, identifier, number, first=0, second=0):
    code = seccomp.program(machine)
    data = struct.pack("<IIQ6Q", number, identifier, 0, first, second, 0, 0, 0, 0)
    position = register = 0
    while True:
        operation, if_true, if_false, value = struct.unpack_from("<HBBI", code, 8 * position)
        position += 1
        if operation == 0x06:
            return VERDICTS[value]
        if operation == 0x20:
            (register,) = struct.unpack_from("<I", data, value)
        elif operation == 0x54:
            register &= value
        else:
            tests = {0x15: register == value, 0x35: register >= value, 0x45: register & value}
            position += if_true if tests[operation] else if_false


def verdict(convention, *call):
    return interpret(*CONVENTIONS[convention][:2], *call)


def name_of(convention, number):
    column = CONVENTIONS[convention][2]
    names = {row[column]: name for name, row in TABLE.items()}
    if convention == "x86_64":
        names |= {number: name for name, number in syscalls.X32_OWN.items()}
        number &= ~X32
    is_known = any(number in numbers for numbers in syscalls.KNOWN[column])
    return names.get(number, "other" if is_known else "unknown")


def expected(convention, number, first=0, second=0):
    name, first, second = name_of(convention, number), first % 2**32, second % 2**32
    if name in ("unknown", "clone3") or (name, first) == ("socketcall", 1):
        return "ENOSYS"
    is_denied = {
        "clone": any(first & flag for flag in NAMESPACES),
        "ioctl": second in (TIOCSTI, TIOCLINUX),
        "personality": first not in PERSONALITIES,
        "socket": first in (*RARE_FAMILIES, AF_VSOCK) or first > 45,
    }.get(name, name in syscalls.DENIED)
    return "EPERM" if is_denied else "allow"


def calls_of(convention):
    """Every number, and the arguments that matter."""
    numbers = [*range(600), *(range(X32, X32 + 600) if convention == "x86_64" else ())]
    return [
        (convention, number, *arguments)
        for number in numbers
        for arguments in ARGUMENTS.get(name_of(convention, number), [(0, 0)])
    ]


CALLS_WITH_ARGUMENTS = {
    name: [call for call in calls_of(name) if any(call[2:])] for name in CONVENTIONS
}


@every_convention
def test_every_call_gets_its_verdict(convention):
    assert [call for call in calls_of(convention) if verdict(*call) != expected(*call)] == []


@every_convention
@given(st.data())
def test_any_number_and_arguments_get_their_verdict(convention, data):
    _, number, first, second = data.draw(st.sampled_from(CALLS_WITH_ARGUMENTS[convention]))
    low, high = st.integers(0, 2**32 - 1), st.integers(0, 2**32 - 1).map(lambda bits: bits << 32)
    number = data.draw(st.just(number) | low)
    arguments = [data.draw(st.just(value) | low) | data.draw(high) for value in (first, second)]
    assert verdict(convention, number, *arguments) == expected(convention, number, *arguments)


@pytest.mark.parametrize(("machine", "other"), [("x86_64", 0xC00000B7), ("aarch64", 0x40000028)])
def test_a_call_by_another_convention_kills(machine, other):
    assert {interpret(machine, other, number) for number in range(600)} == {"kill"}


def test_another_machine_is_refused():
    with pytest.raises(MachineLacks, match="no seccomp filter for riscv64"):
        seccomp.program("riscv64")


def numbers_in(header):
    path = next(Path("/usr/include").glob(f"**/{header}"), None) or pytest.skip(f"needs {header}")
    pattern = r"#define __NR(?:3264)?_(\w+)\s+(?:\(__X32_SYSCALL_BIT \+ )?(\d+)"
    return {name: int(number) for name, number in re.findall(pattern, path.read_text())}


@every_convention
def test_the_numbers_are_those_of_the_kernels_headers(convention):
    _, _, column, header = CONVENTIONS[convention]
    numbers = numbers_in(header)
    numbers.pop("syscalls", None)  # This is their count.
    if convention == "aarch64":  # The header has these for 32-bit machines.
        numbers = {name: number for name, number in numbers.items() if not 403 <= number <= 423}
    newest = max(numbers.values())
    ours = {name: row[column] for name, row in TABLE.items() if (row[column] or 0) <= newest}
    assert ours == {name: numbers.get(name) for name in ours}
    unknown = {name for name, number in numbers.items() if name_of(convention, number) == "unknown"}
    assert {name for name in unknown if numbers[name] <= 466} <= {"uprobe"}


def test_x32_has_the_same_rules_under_its_own_numbers():
    numbers = numbers_in("unistd_x32.h")
    named = {name: name_of("x86_64", X32 | number) for name, number in numbers.items()}
    assert {name for name in named if name in TABLE} == {n for n in named if named[n] == n}


VERDICTS_PROGRAM = Path(__file__).with_name("verdicts.py").read_text()
# Newer kernels carry out uretprobe and uprobe without asking any filter.
REAL_CALLS = [
    call
    for call in calls_of("x86_64") + calls_of("i386")
    if call[:2] not in (("x86_64", 335), ("x86_64", 336))
]


def parse_verdicts(output):
    return {
        call: found for call, found in zip(REAL_CALLS, json.loads(output), strict=True) if found
    }


def verdicts_in_bwrap():
    calls = json.dumps(REAL_CALLS)
    return parse_verdicts(output_of(VERDICTS_PROGRAM, calls, seccomp=seccomp.program()))


@needs_bwrap
@on_x86_64
def test_the_kernel_gives_the_same_verdicts():
    found = verdicts_in_bwrap()
    assert len(found) > 1200
    assert found == {call: expected(*call) for call in found}


@needs_bwrap
def test_programs_work_but_make_no_namespace():
    source = """
import socket, subprocess, threading
threading.Thread(target=socket.socket).start()
print(subprocess.run(["unshare", "--user", "true"], stderr=subprocess.DEVNULL).returncode)
"""
    assert output_of(source) == "0\n"
    assert output_of(source, seccomp=seccomp.program()) == "1\n"


@needs_bwrap
@on_x86_64
@pytest.mark.docker
async def test_it_differs_from_dockers_filter_only_on_purpose(main_engine):
    async with ar.create(DOCKER, network="none") as rt:
        result = await rt.run(["python3", "-c", VERDICTS_PROGRAM, json.dumps(REAL_CALLS)])
    assert result.ok, result.stderr
    ours, dockers = verdicts_in_bwrap(), parse_verdicts(result.stdout)
    differences = {
        (call, ours[call], dockers[call]) for call in ours if ours[call] != dockers[call]
    }
    reasons = {difference: reason_for(*difference) for difference in differences}
    assert [difference for difference, reason in reasons.items() if not reason] == []
    assert ours.keys() == dockers.keys() and differences


def reason_for(call, ours, dockers):
    """Explain a difference from Engine 28."""
    convention, number, first, second = call
    name, plain = name_of(convention, number), number & ~X32
    if (ours, dockers) == ("EPERM", "allow"):
        if name == "ioctl" and second in (TIOCSTI, TIOCLINUX):
            return "These type into a terminal."
        if name == "socket" and (first in RARE_FAMILIES or first > 45):
            return "Later versions of Docker's profile deny these families too."
    if (name, first, ours) == ("socketcall", 1, "ENOSYS"):
        return "It would make a socket of any family."
    if (name, ours, dockers) == ("unknown", "ENOSYS", "EPERM"):
        return "Docker gives ENOSYS only above the highest number that it knows."
    if convention == "i386" and number in (222, 223, 251, 285, *range(387, 393), 415):
        return "No call has this number, so the kernel gives ENOSYS."
    is_misplaced = plain in REPLACED_ON_X32 if number & X32 else 512 <= plain <= 547
    if convention == "x86_64" and is_misplaced:
        return "x86_64 and x32 share their rules. The kernel gives ENOSYS for the other's numbers."
    return None
