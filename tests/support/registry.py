"""Private images in the real registry of a throwaway engine, and a user's Docker settings."""

import base64
import json
import os

from . import leaks
from .specs import BUSYBOX


class Settings:
    """A config.json of the test's own, in which nobody is logged in at first."""

    def __init__(self, folder, monkeypatch):
        folder.mkdir()
        self.folder, self._table = folder, {}
        monkeypatch.setenv("DOCKER_CONFIG", str(folder))

    def update(self, **table):
        self._table |= table
        (self.folder / "config.json").write_text(json.dumps(self._table))

    def log_in(self, engine, password=None):
        pair = f"{engine.username}:{password or engine.password}"
        self.update(auths={engine.registry: {"auth": base64.b64encode(pair.encode()).decode()}})


class PrivateImages:
    """Each has a layer of its own, and is in the registry alone until a test pulls it."""

    def __init__(self, engine, folder):
        self._engine, self._folder, self._names = engine, folder, []
        folder.mkdir()
        pair = base64.b64encode(f"{engine.username}:{engine.password}".encode()).decode()
        settings = json.loads((engine.folder / "client/config.json").read_text())
        self.plugin_folders = settings["cliPluginsExtraDirs"]
        settings["auths"] = {engine.registry: {"auth": pair}}
        (folder / "config.json").write_text(json.dumps(settings))

    def _docker(self, *args, **options):
        return self._engine.docker("--config", self._folder, *args, **options)

    def push(self, *lines, base=BUSYBOX, platforms=None):
        """Returns the name of an image that these lines of a Dockerfile make."""
        name = f"{self._engine.registry}/task-{os.urandom(4).hex()}"
        self._names.append(name)
        text = "\n".join((f"FROM {base}", *lines, "COPY <<END /name", name, "END"))
        options = [f"--platform={platforms}"] if platforms else []
        self._docker("build", "--provenance=false", *options, "--tag", name, "-", input=text)
        self._docker("push", name)
        self._docker("rmi", name)
        return name

    def is_local(self, name):
        return bool(self._docker("images", "--quiet", name))

    def remove(self):
        leaks.wait_for_removals()
        for name in filter(self.is_local, self._names):
            self._docker("rmi", name)
