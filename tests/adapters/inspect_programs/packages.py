"""Prints, for each Compose file that is named, its own folder and those that it may read."""

import json
import sys
from pathlib import Path

from anyruntime.adapters.inspect._config import runtime_for

projects = [runtime_for("task", file, {}, Path("/nowhere")).config.compose for file in sys.argv[1:]]
print(json.dumps([[str(folder) for folder in (c.directory, *c.readable)] for c in projects]))
