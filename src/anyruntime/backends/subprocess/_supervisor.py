"""The parent of a subprocess sandbox's guest, which cleans up as a container engine would.

However the guest ends, this kills what is left and removes the scratch folder. It runs as a
script on a bare Python, and the host imports it for the layout of that folder.
"""

import _thread
import os
import signal
import sys

LABELS_FILE = "labels.json"
# A byte on this pipe ends the sandbox. Unlike a recorded pid, it cannot lead to another process.
STOP_PIPE = "stop"
WORK, HOME, TMP = "work", "home", "tmp"
# rm copes with any depth. Only folders are opened up, as a file may be a hard link to the user's.
REMOVE_TREE = (
    "/bin/sh",
    "-c",
    'command -p rm -rf -- "$0" || '
    '{ command -p find "$0" -type d ! -perm -700 -exec /bin/chmod u+rwx {} ";"; '
    'command -p rm -rf -- "$0"; }',
)


def _make_scratch(scratch: str, labels: str) -> int | None:
    """Return the stop pipe, which is open before the labels let anyone find the sandbox."""
    os.mkdir(scratch, 0o700)
    try:
        os.mkfifo(path := os.path.join(scratch, STOP_PIPE), 0o600)
        stop_pipe = os.open(path, os.O_RDWR)
    except OSError:  # Some file systems have no pipes.
        stop_pipe = None
    with open(os.path.join(scratch, LABELS_FILE), "w") as file:
        file.write(labels)
    for folder in (WORK, HOME, TMP):
        os.mkdir(os.path.join(scratch, folder), 0o700)
    return stop_pipe


def _end_when_asked(stop_pipe: int) -> None:
    os.read(stop_pipe, 1)
    os.kill(os.getpid(), signal.SIGTERM)


def _wait_for(guest: int) -> int:
    """Wait until the guest exits, or is killed because we are asked to end."""
    while True:
        if signal.sigwait(_AWAITED) != signal.SIGCHLD:
            os.kill(guest, signal.SIGKILL)
        pid, status = os.waitpid(guest, os.WNOHANG)
        if pid:
            code = os.waitstatus_to_exitcode(status)
            return code if code >= 0 else 128 - code


def _reap_all() -> None:
    # A survivor that we may not kill, such as a setuid program, must not hold us up.
    while True:
        try:
            if not os.waitpid(-1, os.WNOHANG)[0] and not _child_exits_soon():
                return
        except ChildProcessError:
            return


def _child_exits_soon() -> bool:
    signal.alarm(1)
    return signal.sigwait((signal.SIGCHLD, signal.SIGALRM)) == signal.SIGCHLD


_AWAITED = (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


def main() -> None:
    scratch, labels, loader = sys.argv[1:]
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_BLOCK, (*_AWAITED, signal.SIGALRM))
    # The guest's modules stand alone, which spares us the import of the whole library.
    sys.path.append(os.path.dirname(os.path.dirname(os.path.dirname(__file__))))
    guest_package = __import__("_guest", fromlist=["kernel", "process_tree"])
    kernel, process_tree = guest_package.kernel, guest_package.process_tree
    kernel.adopt_orphans()
    stop_pipe = _make_scratch(scratch, labels)

    guest = os.fork()
    if guest == 0:
        if stop_pipe is not None:
            os.close(stop_pipe)
        exec(loader, {})
        return
    null = os.open(os.devnull, os.O_RDWR)
    for fd in (0, 1, 2):  # The host must see the stream end when the guest does.
        os.dup2(null, fd)
    if stop_pipe is not None:
        try:
            _thread.start_new_thread(_end_when_asked, (stop_pipe,))
        except RuntimeError:  # No thread can be started, but the guest must still be supervised.
            os.close(stop_pipe)
    exit_code = _wait_for(guest)
    process_tree.kill_all(lambda: process_tree.own_descendants(process_tree.process_table()))
    _reap_all()
    os.waitpid(os.posix_spawn(REMOVE_TREE[0], [*REMOVE_TREE, scratch], {}), 0)
    os._exit(exit_code)


if __name__ == "__main__":
    main()
