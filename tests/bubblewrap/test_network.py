"""An open network leads out, but not to the host's loopback. The host is a namespace of ours."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from ..support.registry import PrivateImages, Settings
from ..support.specs import DEBIAN

pytestmark = [
    pytest.mark.bubblewrap,
    pytest.mark.skipif(os.geteuid() != 0, reason="it makes a network and a user, as root"),
]

HERE = Path(__file__).parent
ARCHIVE = f"docker-archive:{HERE.parents[1] / '.tools/images/debian.tar'}"
HOST = "192.0.2.1"
# It answers each question for an IPv4 address with the host's, and any other with nothing.
RESOLVER = f"""
import socket
server = socket.socket(type=socket.SOCK_DGRAM)
server.bind(("127.0.0.1", 53))
print(flush=True)
while True:
    query, client = server.recvfrom(512)
    end = query.index(0, 12) + 5
    is_known = query[end - 4 : end - 2] == b"\\0\\1"
    head = query[:2] + bytes([0x81, 0x80, 0, 1, 0, is_known, 0, 0, 0, 0]) + query[12:end]
    answer = bytes.fromhex("c00c 0001 0001 00000000 0004") + socket.inet_aton("{HOST}")
    server.sendto(head + answer * is_known, client)
"""
IN_A_NETWORK = f"""
set -e
ip link set lo up
ip link add out type veth peer name far
ip address add {HOST}/24 dev out
ip link set far up
ip link set out up
ip route add default via 192.0.2.2
mount --bind "$SCRATCH/resolv.conf" /etc/resolv.conf
[ -z "$HIDDEN" ] || mount --bind /dev/null "$HIDDEN"
mkfifo "$SCRATCH/ready"
"$PYTHON" -c "$RESOLVER" > "$SCRATCH/ready" &
read -r _ < "$SCRATCH/ready"
# Under systemd every mount is shared. These are shared only with namespaces made from this one.
for folder in outer outer/inner; do
    mkdir "$SCRATCH/$folder"
    mount -t tmpfs witness "$SCRATCH/$folder"
done
mount --make-rshared /
"$@"
mountpoint "$SCRATCH/outer/inner" >&2
"""
AS_USER = [HERE / "as-user.sh"]


@pytest.mark.parametrize("become", [[], AS_USER], ids=["root", "user"])
@pytest.mark.parametrize("program", ["slirp4netns", "pasta"])
def test_it_reaches_the_hosts_network_by_name_until_it_is_closed(tmp_path, program, become):
    if not shutil.which(program):
        pytest.skip(f"{program} is not installed")
    (tmp_path / "resolv.conf").write_text("nameserver 127.0.0.1\n")
    hidden = (program == "pasta" and shutil.which("slirp4netns")) or ""
    env = {"SCRATCH": str(tmp_path), "HIDDEN": hidden, "RESOLVER": RESOLVER}
    command = ["unshare", "--net", "--mount", "--pid", "--kill-child", "--mount-proc"]
    command += ["sh", "-c", IN_A_NETWORK, "sh", *become]
    command += [sys.executable, "-W", "error", HERE / "open_network.py", HOST, ARCHIVE]
    said = subprocess.check_output(command, env={**os.environ, **env, "PYTHON": sys.executable})
    assert json.loads(said) == [[HOST, "server.test"], [], [HOST, "server.test"]]


PULLING = """
import sys, anyruntime as ar
with ar.sync.create("bubblewrap", image=sys.argv[1], network="none") as rt:
    print(rt.shell("cat /name; pwd; echo $FROM; id -u; stat -c %u /data").stdout)
"""


@pytest.mark.docker
@pytest.mark.parametrize("become", [[], AS_USER], ids=["root", "user"])
def test_a_private_image_is_pulled_from_the_real_registry(
    main_engine, tmp_path, monkeypatch, become
):
    host = "10.200.0.1:5000"  # Only the engine can resolve the registry's name.
    lines = [
        "RUN mkdir /data && chown 1000 /data",
        "WORKDIR /data",
        "ENV FROM=registry",
        "USER 1000",
    ]
    pushed = PrivateImages(main_engine, tmp_path / "pusher").push(*lines, base=DEBIAN)
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        os.chmod(folder, 0o755)
        settings = Settings(Path(folder, "docker"), monkeypatch)
        settings.update(
            auths={host: {"username": main_engine.username, "password": main_engine.password}}
        )
        (trusted := settings.folder / "certs.d" / host).mkdir(parents=True)
        shutil.copyfile(main_engine.tls_folder / "ca.pem", trusted / "ca.crt")
        monkeypatch.setenv("ANYRUNTIME_STORE_DIR", f"{folder}/store")
        command = [
            *become,
            sys.executable,
            "-c",
            PULLING,
            pushed.replace(main_engine.registry, host),
        ]
        said = subprocess.check_output(command, text=True)
    assert said.split() == [pushed, "/data", "registry", "1000", "1000"]
