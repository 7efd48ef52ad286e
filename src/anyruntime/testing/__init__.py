"""The conformance checks, for `runtime probe`, for pytest and for any third-party backend."""

from ._check import Check, CheckFailed
from ._checks import CHECKS
from ._matrix import cells, matrix
from ._probe import CheckResult, Report, probe

__all__ = ["CHECKS", "Check", "CheckFailed", "CheckResult", "Report", "cells", "matrix", "probe"]
