"""PID 1 of a container sandbox. It starts commands, opens files and reaps orphans.

Each request is a packet of descriptors: a file holding its JSON, then those it works on. The
server keeps the other ends of a command's pipes, so no output passes through here. There is one
thread, so the daemon still answers when the sandbox has run out of pids.
"""

import contextlib
import errno
import json
import os
import pwd
import select
import signal
import socket
import stat
import struct
import subprocess
import sys

commands = set()
egress_is_open = False


def look_up(user):
    """Takes `name` or `uid`, and optionally `:gid` or `:group`, as an image's USER does."""
    name, _, group = user.partition(":")
    try:
        entry = pwd.getpwuid(int(name)) if name.isdigit() else pwd.getpwnam(name)
        name, uid, gid, home = entry.pw_name, entry.pw_uid, entry.pw_gid, entry.pw_dir
    except KeyError:
        if not name.isdigit():
            raise OSError(errno.EINVAL, f"unknown user {name}") from None
        uid, gid, home = int(name), 0, "/" if int(name) else "/root"
    if group.isdigit():
        gid = int(group)
    elif group:
        with open("/etc/group") as groups:
            gid = next((int(row.split(":")[2]) for row in groups if row.startswith(f"{group}:")), 0)
    return name, uid, gid, home


def spawn(stdin, stdout, stderr, *, argv, image_env, env, cwd, user, user_was_named):
    if user_was_named and user not in (entry.pw_name for entry in pwd.getpwall()):
        raise OSError(errno.EINVAL, f"unknown user {user}")
    name, uid, gid, home = look_up(user)
    account = {"HOME": home, "USER": name, "LOGNAME": name}
    env = (image_env | account if user_was_named else account | image_env) | env
    # Naming no identity lets Python use vfork.
    identity = {"user": uid, "group": gid, "extra_groups": os.getgrouplist(name, gid)}
    process = subprocess.Popen(
        argv,
        stdin=stdin,
        stdout=stdout,
        stderr=stderr,
        env=env,
        cwd=cwd or (home if os.path.isdir(home) else "/"),
        start_new_session=True,
        **(identity if uid or gid else {}),
    )
    process.returncode = 0  # Or Popen would reap it behind our back.
    commands.add(process.pid)
    return process.pid


def send_signal(*, pid, number, group):
    if pid in commands:
        os.kill(-pid if group else pid, number)


@contextlib.contextmanager
def acting_as(user):
    _, uid, gid, _ = look_up(user)
    os.setegid(gid)
    os.seteuid(uid)
    try:
        yield
    finally:
        os.seteuid(0)
        os.setegid(0)


def open_regular(path, flags, mode=0):
    file = open(os.open(path, flags | os.O_NONBLOCK, mode), "r+b", buffering=0)  # noqa: SIM115
    if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
        file.close()
        raise OSError(errno.EINVAL, "Not a regular file")
    return file


def write_file(source, *, path, mode, user):
    with acting_as(user):
        os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
        with open_regular(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, mode) as file:
            done = 0
            while data := os.pread(source, 1 << 18, done):
                done += os.write(file.fileno(), data)


def open_file(*, path, user):
    with acting_as(user):
        return open_regular(path, os.O_RDONLY)


def head(path):
    try:
        with open_regular(path, os.O_RDONLY) as file:
            return file.read(1 << 18).decode(errors="replace").strip()
    except OSError:
        return ""


def job_state(*, job_id):
    # Liveness comes first: a job may write its exit code and go between the two reads.
    pid = head(f"/tmp/job_{job_id}.launch/pid")
    alive = pid.isdigit() and f"/tmp/job_{job_id}.exit" in head(f"/proc/{pid}/cmdline")
    if (code := head(f"/tmp/job_{job_id}.exit")).isdigit():
        return int(code)
    return "running" if alive else "lost"


def set_egress(*, is_open):
    global egress_is_open
    egress_is_open = is_open


ACTIONS = {
    action.__name__: action
    for action in (spawn, send_signal, write_file, open_file, job_state, set_egress)
}


def serve(server):
    _, fds, _, _ = socket.recv_fds(server, 1, 4)
    if not fds:
        os._exit(0)
    with contextlib.ExitStack() as stack:
        for fd in fds:
            stack.callback(os.close, fd)
        request = json.loads(os.pread(fds[0], os.fstat(fds[0]).st_size, 0))
        reply, files = {"id": request.pop("id")}, []
        try:
            result = ACTIONS[request.pop("action")](*fds[1:], **request)
            if hasattr(result, "fileno"):
                files.append(stack.enter_context(result).fileno())
            else:
                reply["result"] = result
        except (OSError, ValueError) as error:
            reply["error"] = getattr(error, "errno", errno.EINVAL), str(error)[:1000]
        socket.send_fds(server, [json.dumps(reply).encode()], files)


def reap(server):
    with contextlib.suppress(ChildProcessError):
        while (child := os.waitpid(-1, os.WNOHANG))[0]:
            if child[0] in commands:
                commands.remove(child[0])
                code = os.waitstatus_to_exitcode(child[1])
                server.send(json.dumps({"exited": child[0], "code": code}).encode())


def greet(witness, visitors):
    visitor, _ = witness.accept()
    if egress_is_open:
        visitors.append(visitor)
    else:
        visitor.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        visitor.close()


def answer(visitor, visitors):
    """Waits for the blank line, as closing with input unread would reset the connection."""
    with contextlib.suppress(OSError):
        data = visitor.recv(1 << 16)
        if data.strip() and not data.endswith((b"\r\n\r\n", b"\n\n")):
            return
        visitor.send(b"HTTP/1.1 200 OK\r\nContent-Length: 3\r\nConnection: close\r\n\r\nok\n")
    visitors.remove(visitor)
    visitor.close()


def main(socket_path, port):
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # PID 1 gets no signal that it has no handler for.
    signal.signal(signal.SIGCHLD, lambda *_: None)
    woken, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
    witness, visitors = socket.create_server(("127.0.0.1", int(port))), []
    server = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    server.connect(socket_path)
    while True:
        for ready in select.select([server, woken, witness, *visitors], [], [])[0]:
            if ready is server:
                serve(server)
            elif ready is witness:
                greet(witness, visitors)
            elif ready == woken:
                os.read(woken, 4096)
                reap(server)
            else:
                answer(ready, visitors)


if __name__ == "__main__":
    main(*sys.argv[1:])
