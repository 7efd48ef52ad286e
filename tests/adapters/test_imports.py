import pytest


@pytest.mark.parametrize("name", ["harbor", "inspect", "verifiers"])
def test_anyruntime_does_not_import_a_framework_that_is_installed(framework, name):
    program = "import sys, anyruntime as ar, anyruntime.adapters; ar.create(); print(*sys.modules)"
    loaded = set(framework(name).run("python", "-c", program).split())
    assert {"anyruntime", "harbor", "inspect_ai", "verifiers"} & loaded == {"anyruntime"}
