"""The blocking form of `anyruntime.scripts`."""

from .. import scripts as _scripts
from ._functions import blocking_function

__all__ = ["prepare_script", "run_script"]

prepare_script = blocking_function(_scripts.prepare_script, __name__)
run_script = blocking_function(_scripts.run_script, __name__)
