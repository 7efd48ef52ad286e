"""Prints the options that each Compose file gives on bubblewrap, or its refusal, as JSON."""

import json
import sys
from pathlib import Path

import anyruntime as ar
from anyruntime.adapters.inspect._config import runtime_for

SHOWN = {"image", "network", "workdir", "user", "env", "cpus", "memory_gb", "pull"}


def outcome(text):
    Path("compose.yaml").write_text(text)
    try:
        config = runtime_for("task", "compose.yaml", {}, Path()).config
    except ar.ConfigError as error:
        return str(error)
    return {key: getattr(config, key) for key in SHOWN & config.model_fields_set}


print(json.dumps([outcome(text) for text in json.loads(sys.argv[1])]))
