"""An owner is dead only when that is certain."""

import json
import os
import subprocess
import sys
from dataclasses import replace

import pytest

from anyruntime._core.owner import Owner

ME = Owner.current()


@pytest.fixture
def dead():
    with subprocess.Popen(["true"]) as process:
        return replace(ME, pid=process.pid)


def test_a_living_and_a_dead_owner(dead):
    assert (Owner.from_label(ME.label()).state(), dead.state()) == ("alive", "dead")


@pytest.mark.parametrize("field", ["host", "machine", "namespace"])
def test_an_owner_elsewhere_is_unknown(dead, field):
    assert replace(dead, **{field: "other"}).state() == "unknown"


@pytest.mark.skipif(sys.platform != "linux", reason="it takes /proc")
def test_a_reused_pid_and_a_zombie_are_dead():
    assert replace(ME, started="1").state() == "dead"
    program = "from anyruntime._core.owner import Owner; print(Owner.current().label())"
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE) as child:
        owner = Owner.from_label(child.stdout.read())
        os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT)
        assert owner.state() == "dead"


@pytest.mark.parametrize("pid", [0, -1, 2**40, "1", True, None])
def test_a_label_cannot_name_a_process_group(pid):
    assert Owner.from_label(json.dumps({**json.loads(ME.label()), "pid": pid})) is None


def test_a_label_from_a_later_release_is_read():
    assert Owner.from_label(json.dumps({**json.loads(ME.label()), "new": 1})) == ME
