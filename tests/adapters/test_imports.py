import pytest


@pytest.mark.parametrize("name", ["harbor", "inspect", "mini-swe-agent", "verifiers"])
def test_anyruntime_does_not_import_a_framework_that_is_installed(framework, name):
    program = "import sys, anyruntime as ar, anyruntime.adapters; ar.create(); print(*sys.modules)"
    loaded = set(framework(name).run("python", "-c", program).split())
    frameworks = {"harbor", "inspect_ai", "minisweagent", "verifiers"}
    assert {"anyruntime", *frameworks} & loaded == {"anyruntime"}
