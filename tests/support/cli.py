"""The command line, in a pipe."""

import os
import subprocess
import sys


def runtime(*args, code=0, input=b""):
    """Run the command, and check its exit code."""
    command = [os.path.join(os.path.dirname(sys.executable), "runtime"), *args]
    done = subprocess.run(command, input=input, capture_output=True)
    assert b"Traceback" not in done.stderr
    assert done.returncode == code, done
    return done
