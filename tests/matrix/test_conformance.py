"""The capability matrix: one cell for each check and backend."""

import re

import pytest

import anyruntime as ar
from anyruntime.testing import CHECKS, cells, matrix

from ..support.specs import BARE_BUBBLEWRAP, BARE_DOCKER, BUBBLEWRAP, DOCKER, PRIME, on_standin

SPECS = {"subprocess": "subprocess", "docker": DOCKER, "docker_bare": BARE_DOCKER}
SPECS |= {"bubblewrap": BUBBLEWRAP, "bubblewrap_bare": BARE_BUBBLEWRAP}
CELLS = [*cells(SPECS), *on_standin(cells, [PRIME])]
RUN_ELSEWHERE = (
    # By the probe of Prime with its unknowns reversed.
    r"prime-(parallel_|services_|files_read|large_|policies_|the_proxy|idle_|equal_)",
    r"prime-(a_blocked_|harness_var|ports_carry|stop_|leaving_|killing_|terminate_|unread_)",
    # By the contract of a bare Compose service.
    r"docker_bare-(?!timeout_|files_|trees_|commands_run|exposed_)",
)


@pytest.mark.slow("docker", "prime")  # The next test runs these, without a start for each.
@pytest.mark.parametrize(("check", "spec"), CELLS)
async def test_cell(check, spec):
    await check.run(spec)


@pytest.mark.docker
@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    "spec",
    [
        pytest.param(DOCKER, id="docker"),
        pytest.param(BARE_DOCKER, id="docker_bare"),
        pytest.param(PRIME, id="prime", marks=[pytest.mark.prime, pytest.mark.prime_standin]),
    ],
)
@pytest.mark.timeout(600)
async def test_the_cells_of_a_backend_in_one_sandbox(request, spec, subtests):
    chosen = [
        cell
        for cell in CELLS
        if cell.id.startswith(f"{request.node.callspec.id}-")
        and not any(re.match(pattern, cell.id) for pattern in RUN_ELSEWHERE)
        and not skip_reasons(cell)
    ]
    assert chosen
    async with ar.create(spec) as rt:
        for cell in chosen:
            with subtests.test(cell.id):
                await cell.values[0]._run_in(rt)


def test_every_capability_has_a_refusal_check():
    assert {check.refuses for check in CHECKS} - {None} == set(ar.Capability)


def test_every_declared_capability_has_a_proof():
    declared = {flag for name in ar.backend_names() for flag in ar.backend_class(name).capabilities}
    assert declared <= {flag for check in CHECKS for flag in check.needs} == set(ar.Capability)


def skip_reasons(param):
    return [mark.kwargs["reason"] for mark in param.marks if mark.name == "skip"]


def test_cells_are_marked_by_backend_and_capability():
    by_id = {cell.id: cell for cell in cells(["subprocess"])}
    assert len(by_id) == len(CHECKS)
    cell = by_id["subprocess-commands_run_as_the_user"]
    assert [mark.name for mark in cell.marks] == ["subprocess", "user_switching", "skip"]
    assert {type(mark.name) for mark in cell.marks} == {str}  # pytest-xdist cannot send an enum.
    assert skip_reasons(cell) == ["subprocess: user_switching is not declared"]
    assert skip_reasons(by_id["subprocess-other_users_are_refused"]) == []


def test_a_missing_engine_is_a_skip_except_in_ci(monkeypatch, tmp_path):
    absent = ar.DockerConfig(docker_host=f"unix://{tmp_path}/none.sock")
    monkeypatch.setenv("CI", "")
    assert "cannot be used" in skip_reasons(matrix(specs=[absent])[0])[0]
    monkeypatch.setenv("CI", "true")
    assert skip_reasons(matrix(specs=[absent])[0]) == []


def test_the_default_matrix_takes_its_image_from_the_environment(monkeypatch):
    monkeypatch.setenv("CI", "true")
    monkeypatch.setenv("ANYRUNTIME_TEST_IMAGE", "my-image")
    params = {param.id: param for param in matrix(needs={"user_switching"})}
    assert params["docker"].values[0].image == "my-image"
    assert (bool(skip_reasons(params["subprocess"])), skip_reasons(params["docker"])) == (True, [])
