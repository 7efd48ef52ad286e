"""Installs Compose from conda-forge in a folder, if an engine is here and Compose is not."""

import asyncio
import os
import shutil
import subprocess
import sys

import anyruntime as ar
from anyruntime._compose.program import find_compose


def why_not(check):
    try:
        asyncio.run(check)
    except ar.BackendUnavailable as error:
        return error
    return None


def main(folder):
    if why_not(ar.list_sandboxes("docker")) or not why_not(find_compose()):
        return
    if installer := shutil.which("micromamba") or shutil.which("mamba") or shutil.which("conda"):
        print(f"Installing Compose in {folder}. This happens once.", flush=True)
        options = ["--yes", "--quiet", "--override-channels", "--channel", "conda-forge"]
        prefix = os.path.abspath(folder)
        subprocess.run([installer, "create", *options, "--prefix", prefix, "docker-compose>=2"])
    if error := why_not(find_compose()):
        if os.environ.get("CI", "").lower() == "true":
            sys.exit(f"CI is true, so Compose is required. {error}")
        print(f"Skipped all that needs Compose. {error}")


if __name__ == "__main__":
    main(sys.argv[1])
