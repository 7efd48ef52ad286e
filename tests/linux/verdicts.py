"""A program that prints the verdict of the seccomp filter it runs under on each of some calls.

It needs x86_64. Its argument is JSON: a list of convention, number and two arguments.

None of the calls is carried out. A second filter hands each to a thread, which refuses it with a
code of its own. The kernel prefers an error to that, so the first filter's refusals still show.
"""

import ctypes
import errno
import fcntl
import json
import mmap
import os
import struct
import sys
import threading

INTERCEPTED = 999
# Each takes the number and two arguments, and makes the call.
X86_64 = bytes.fromhex(
    "89f8"  # mov eax, edi
    "4889f7"  # mov rdi, rsi
    "4889d6"  # mov rsi, rdx
    "0f05"  # syscall
    "c3"  # ret
)
I386 = bytes.fromhex(
    "53"  # push rbx
    "89f8"  # mov eax, edi
    "89f3"  # mov ebx, esi
    "89d1"  # mov ecx, edx
    "cd80"  # int 0x80
    "5b"  # pop rbx
    "c3"  # ret
)
GETPID = {"x86_64": 39, "i386": 20}


def intercept_calls_from(page):
    """Return the descriptor that is notified of each call made by code in the page."""
    instructions = [
        (0x20, 0, 0, 12),  # Load the high half of the instruction pointer.
        (0x15, 0, 4, page >> 32),
        (0x20, 0, 0, 8),  # Load its low half.
        (0x54, 0, 0, 0xFFFFF000),
        (0x15, 0, 1, page & 0xFFFFFFFF),
        (0x06, 0, 0, 0x7FC00000),  # SECCOMP_RET_USER_NOTIF
        (0x06, 0, 0, 0x7FFF0000),  # SECCOMP_RET_ALLOW
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *i) for i in instructions))
    header = struct.pack("HP", len(instructions), ctypes.addressof(code))
    libc = ctypes.CDLL(None)
    assert libc.prctl(38, *map(ctypes.c_ulong, (1, 0, 0, 0))) == 0  # PR_SET_NO_NEW_PRIVS
    listener = libc.syscall(317, 1, 8, header)  # seccomp(SET_MODE_FILTER, NEW_LISTENER, header)
    assert listener >= 0
    return listener


def refuse_all(listener):
    while True:
        notice = fcntl.ioctl(listener, 0xC0502100, bytes(80))  # SECCOMP_IOCTL_NOTIF_RECV
        reply = notice[:8] + struct.pack("qiI", 0, -INTERCEPTED, 0)
        fcntl.ioctl(listener, 0xC0182101, reply)  # SECCOMP_IOCTL_NOTIF_SEND


def is_supported(call, number):
    """A kernel without i386's convention kills a process that uses it."""
    if (child := os.fork()) == 0:
        call(number, 0, 0)
        os._exit(0)
    return os.waitpid(child, 0)[1] == 0


def main():
    memory = mmap.mmap(-1, 4096, prot=mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC)
    memory.write(X86_64 + I386)
    page = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    function = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_uint, ctypes.c_ulong, ctypes.c_ulong)
    calls = {"x86_64": function(page), "i386": function(page + len(X86_64))}
    calls = {name: call for name, call in calls.items() if is_supported(call, GETPID[name])}
    threading.Thread(target=refuse_all, args=[intercept_calls_from(page)], daemon=True).start()
    for name, call in calls.items():
        assert call(GETPID[name], 0, 0) == -INTERCEPTED, "calls would be carried out"
    names = {**errno.errorcode, INTERCEPTED: "allow"}
    verdicts = [
        names[-calls[convention](*values)] if convention in calls else None
        for convention, *values in json.loads(sys.argv[1])
    ]
    print(json.dumps(verdicts))


if __name__ == "__main__":
    main()
