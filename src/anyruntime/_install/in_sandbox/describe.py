"""Prints what decides which wheels this Python can use. It must run on any version, even 2."""

import json
import os
import platform
import sys
import sysconfig

try:
    glibc = os.confstr("CS_GNU_LIBC_VERSION")
except (ValueError, OSError):
    glibc = ""
is_usual = platform.python_implementation() == "CPython" and not sysconfig.get_config_var(
    "Py_GIL_DISABLED"
)
facts = {
    # The task's own virtualenv may be removed or changed.
    "path": os.path.realpath(getattr(sys, "_base_executable", sys.executable)),
    "version": sys.version_info[:3],
    "is_usual": is_usual and sys.maxsize > 2**32,
    "system": sys.platform,
    "machine": platform.machine(),
    "glibc": glibc or "",
}
sys.stdout.write("python " + json.dumps(facts) + "\n")
