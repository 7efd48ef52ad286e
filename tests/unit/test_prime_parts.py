"""Prime's labels, and the reading of what a VM says about itself."""

import os
import subprocess

import pytest

from anyruntime._core.owner import OWNER_LABEL, Owner
from anyruntime.backends.prime._programs import SURVEY, Survey
from anyruntime.backends.prime._resources import from_labels, to_labels


def test_labels_give_back_the_owner():
    labels = from_labels(to_labels("name", {"run": "a=b"}))
    assert Owner.from_label(labels.pop(OWNER_LABEL)) == Owner.current()
    assert labels == {"anyruntime.name": "name", "run": "a=b"}
    assert from_labels(["anyruntime.owner.pid=²", "bare"]) == {"bare": ""}


@pytest.mark.skipif(not os.path.exists("/proc/self/environ"), reason="needs Linux")
def test_the_survey_gives_any_variable_whatever_bash_prints_first(tmp_path):
    (noise := tmp_path / "noise").write_text("echo hello")
    env = {"BASH_ENV": str(noise), "a.b": "1\n2=3", "EMPTY": "", "PATH": os.defpath}
    said = subprocess.check_output(["bash", "-c", SURVEY], env=env, cwd=tmp_path, text=True)
    survey = Survey.parse(said)
    assert (survey.uid, survey.workdir, survey.env) == (os.getuid(), str(tmp_path), env)


@pytest.mark.parametrize("said", ["", "0\x000\x000\0/\0", "\0anyruntime-survey\0²\x000\x000\0/\0"])
def test_anything_else_is_no_survey(said):
    assert Survey.parse(said) is None
