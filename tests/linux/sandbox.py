"""Run a program under bwrap, with all namespaces, no capabilities and read-only files."""

import functools
import os
import shlex
import subprocess
import sys
from contextlib import contextmanager, suppress

import pytest

_BWRAP = ["bwrap", "--unshare-all", "--cap-drop", "ALL", "--die-with-parent", "--new-session"]
_FILES = ["--ro-bind", "/", "/", "--proc", "/proc", "--dev", "/dev"]


@functools.cache
def _bwrap_works():
    with suppress(FileNotFoundError):
        return subprocess.run([*_BWRAP, *_FILES, "true"], capture_output=True).returncode == 0
    return False


needs_bwrap = pytest.mark.skipif(not _bwrap_works(), reason="needs a working bwrap")


@contextmanager
def started(source, *arguments, seccomp=None, cgroup=None):
    """Start Python source in a sandbox, which is killed at the end of the block."""
    words, joins = [*_BWRAP, *_FILES], []
    if cgroup:
        joins = [f"echo 0 > {shlex.quote(str(file))}" for file in cgroup.procs_files()]
        words += ["--tmpfs", "/sys/fs/cgroup"]
        for folder, place in cgroup.mounts():
            words += ["--ro-bind", folder, place]
    with open(os.memfd_create("seccomp"), "r+b") as file:
        if seccomp:
            os.pwrite(file.fileno(), seccomp, 0)
            words += ["--seccomp", str(file.fileno())]
        words += [sys.executable, "-I", "-S", "-u", "-c", source, *arguments]
        with subprocess.Popen(
            ["sh", "-c", " && ".join([*joins, 'exec "$@"']), "sh", *words],
            pass_fds=[file.fileno()],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        ) as process:
            try:
                yield process
            finally:
                process.kill()


def output_of(source, *arguments, **options):
    with started(source, *arguments, **options) as process:
        output, _ = process.communicate()
    assert process.returncode == 0
    return output
