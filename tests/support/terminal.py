"""The command line, on a terminal of its own."""

import fcntl
import os
import select
import signal
import struct
import subprocess
import sys
import termios


class Terminal:
    def __init__(self, *args):
        self.ours, self.its = os.openpty()
        self.modes = termios.tcgetattr(self.its)
        self.resize(30, 100)
        command = ["setsid", "--ctty", sys.executable, "-m", "anyruntime", *args]
        self.cli = subprocess.Popen(
            command,
            **dict.fromkeys(("stdin", "stdout", "stderr"), self.its),
            # A shell starts its background jobs, and so perhaps these tests, with SIGINT ignored.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )

    def resize(self, rows, columns):
        fcntl.ioctl(self.ours, termios.TIOCSWINSZ, struct.pack("HHHH", rows, columns, 0, 0))

    def type(self, keys, until):
        os.write(self.ours, keys)
        seen = b""
        while until not in seen:
            assert select.select([self.ours], [], [], 60)[0], seen
            seen += os.read(self.ours, 4096)

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self.cli.kill()
        self.cli.wait()
        os.close(self.ours)
        os.close(self.its)
