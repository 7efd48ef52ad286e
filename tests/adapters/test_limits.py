"""An adapter leaves out a task's limits only where the machine, not the backend, lacks them."""

import logging

import anyruntime as ar
from anyruntime.adapters._limits import without_unenforceable

from ..support.backends import PlainConfig, PlainRuntime

ASKED = {"cpus": 2, "memory_gb": 1, "image": "task"}


class Limited(PlainRuntime):
    capabilities = frozenset({ar.Capability.RESOURCE_LIMITS})


def kept_by(runtime):
    return without_unenforceable(runtime, ASKED, logging.getLogger(runtime.name), "")


def test_a_backend_that_never_has_limits_is_still_asked_for_them(caplog):
    assert (kept_by(PlainRuntime(PlainConfig())), kept_by(Limited(PlainConfig())), caplog.text) == (
        ASKED,
        ASKED,
        "",
    )


def test_limits_that_the_machine_denies_are_left_out_with_a_warning(caplog):
    (narrowed := Limited(PlainConfig())).capabilities = frozenset()
    assert kept_by(narrowed) == {"image": "task"}
    assert "without their CPU limit" in caplog.text and "without their memory" in caplog.text
