"""What needs no Podman: the search for its socket, and what is refused."""

import asyncio
import os
import socket
from contextlib import asynccontextmanager
from pathlib import Path

import pytest

import anyruntime as ar
from anyruntime.backends.podman import _runtime
from anyruntime.testing import matrix


@pytest.fixture
def run(monkeypatch, scratch_root, tmp_path_factory):
    """A folder in the place of /run."""
    folder = tmp_path_factory.mktemp("run")
    monkeypatch.setattr(_runtime, "_RUN", str(folder))
    monkeypatch.delenv("CONTAINER_HOST")
    monkeypatch.delenv("XDG_RUNTIME_DIR", raising=False)
    return folder


def socket_in(folder):
    path = Path(folder, "podman/podman.sock")
    path.parent.mkdir(parents=True)
    with socket.socket(socket.AF_UNIX) as bound:
        bound.bind(str(path))
    return f"unix://{path}"


def found(host=None):
    return _runtime.find_endpoint(host).host


def test_each_place_comes_before_the_last(run, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    assert socket_in(run) == found()
    assert socket_in(run / "user/1000") == found()
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(run / "xdg"))
    assert socket_in(run / "xdg") == found()
    monkeypatch.setenv("CONTAINER_HOST", f"unix://{run}/variable")
    assert found() == f"unix://{run}/variable"
    assert found(f"unix://{run}/option") == f"unix://{run}/option"


def test_root_prefers_the_rootful_socket(run, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: 0)
    assert socket_in(run / "user/0") == found()
    assert socket_in(run) == found()


async def test_with_no_socket_the_error_names_the_places_and_the_fix(run, monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", socket_in(run / "docker"))
    (run / "podman/podman.sock").mkdir(parents=True)
    with pytest.raises(ar.BackendUnavailable, match=r"Podman has no .*podman\.socket") as caught:
        await ar.create("podman").start()
    assert f"{run}/podman/podman.sock" in str(caught.value)
    assert f"{run}/user/{os.geteuid()}/podman/podman.sock" in str(caught.value)


async def test_a_socket_that_nobody_serves_names_podman_and_the_fix(run):
    socket_in(run)
    with pytest.raises(ar.BackendUnavailable, match=r"The Podman engine .*podman\.socket"):
        await ar.list_sandboxes("podman")


def test_another_kind_of_address_is_refused_and_not_quoted():
    with pytest.raises(ar.BackendUnavailable, match="ssh -L") as caught:
        found("ssh://me:secret@host.invalid/podman.sock")
    assert "secret" not in str(caught.value)


@asynccontextmanager
async def engine_that_says(path, headers):
    async def greet(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(f"HTTP/1.1 200 OK\r\n{headers}\r\nContent-Length: 0\r\n\r\n".encode())
        writer.close()

    async with await asyncio.start_unix_server(greet, path):
        yield f"unix://{path}"
    await asyncio.sleep(0)  # Closed streams give up their descriptors.


@pytest.mark.parametrize(
    ("headers", "message"),
    [
        ("Api-Version: 1.44", "is not Podman. Use the docker backend"),
        ("Api-Version: 1.41\r\nLibpod-Api-Version: 4.3.1", "is not Podman 5 or newer"),
        ("Api-Version: 1.40\r\nLibpod-Api-Version: 3.4.4", "is not Podman 5 or newer"),
    ],
)
async def test_another_engine_is_refused(run, headers, message):
    async with engine_that_says(run / "other", headers) as host:
        with pytest.raises(ar.BackendUnavailable, match=message):
            await ar.create("podman", podman_host=host).start()


@pytest.mark.parametrize("option", [{"gpu": "1"}, {"disk_gb": 1}, {"oci_runtime": "runsc"}])
def test_what_is_not_proven_is_refused(option):
    with pytest.raises(ar.Unsupported, match=f"podman backend cannot honour '{next(iter(option))}"):
        ar.create("podman", **option)


@pytest.mark.parametrize("option", ["docker_host", "docker_context"])
def test_dockers_ways_to_name_an_engine_are_no_options(option):
    with pytest.raises(ar.ConfigError, match=option):
        ar.create("podman", **{option: "any"})


def test_ci_needs_podman_only_where_it_is_named(run, monkeypatch):
    def is_skipped(params):
        return any(mark.name == "skip" for p in params if p.id == "podman" for mark in p.marks)

    monkeypatch.setenv("CI", "true")
    assert (is_skipped(matrix()), is_skipped(matrix(specs=["podman"]))) == (True, False)
