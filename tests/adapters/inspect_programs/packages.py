"""Prints, for each Compose file that is named, the folders that the adapter lets it read."""

import json
import sys
from pathlib import Path

from anyruntime.adapters.inspect._config import runtime_for

projects = [runtime_for("task", file, {}, Path("/nowhere")).config.compose for file in sys.argv[1:]]
print(json.dumps([[str(folder) for folder in compose.readable] for compose in projects]))
