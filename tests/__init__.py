import os
from pathlib import Path

# `make images` fills this store. No test or benchmark touches the user's own.
os.environ.setdefault("ANYRUNTIME_STORE_DIR", str(Path(__file__).parents[1] / ".tools/store"))
