"""The command line, on a terminal of its own."""

import fcntl
import os
import select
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
        self.cli = subprocess.Popen(command, stdin=self.its, stdout=self.its, stderr=self.its)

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
