"""Do one job, and print the bytes that its files hold. Each import delays every snapshot."""

import _thread
import os
import select
import sys


def _end_with_harness() -> None:
    """A pipe reports an error once nobody can read it."""
    watcher = select.poll()
    watcher.register(sys.stdout, 0)
    watcher.poll()
    os._exit(1)


def main() -> None:
    _thread.start_new_thread(_end_with_harness, ())
    os.umask(0)
    job, *arguments = sys.argv[1:]
    try:
        if job == "copy":
            from .copy import copy_upper

            size = copy_upper(*arguments)
        else:
            from .unpack import unpack

            size = unpack(sys.stdin.read())
    except Exception as error:
        os.write(2, (str(error) or type(error).__name__).encode(errors="replace"))
        os._exit(1)
    os.write(1, b"%d" % size)
    os._exit(0)  # An orderly exit may load a library, and by now the root may be a layer.
