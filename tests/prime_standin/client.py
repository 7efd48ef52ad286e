"""Starts the stand-in as a child process, and steers it."""

import json
import subprocess
import sys
import urllib.error
import urllib.request
from pathlib import Path

from .settings import API_KEY, CONTRARY

__all__ = ["CONTRARY", "StandIn"]


class StandIn:
    def __init__(self, simulated=False):
        self.simulated = simulated
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def __enter__(self):
        flags = ["--port", "0", "--until-eof", *(["--simulated"] if self.simulated else [])]
        self._server = subprocess.Popen(
            [sys.executable, "-m", "tests.prime_standin", *flags],
            cwd=Path(__file__).parents[2],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self.url = self._server.stdout.readline().strip()
        if not self.url:
            self.__exit__()
            raise RuntimeError("The stand-in did not start. Its stderr says why.")
        return self

    def __exit__(self, *_):
        self._server.terminate()
        self._server.communicate()

    def env(self, home):
        """Aims the SDK here. The caller unsets PRIME_CONTEXT and PRIME_TEAM_ID."""
        return {
            "HOME": str(home),
            "PRIME_API_BASE_URL": self.url,
            "PRIME_API_KEY": API_KEY,
            "NO_PROXY": "127.0.0.1",
        }

    def _call(self, action, **arguments):
        url, body = f"{self.url}/_control/{action}", json.dumps(arguments).encode()
        try:
            with self._opener.open(url, body, timeout=120) as response:
                return json.load(response)
        except urllib.error.HTTPError as error:
            with error:
                raise ValueError(error.read().decode()) from None

    def reset(self):
        """Forgets all that was made, faults, log, settings and clock. Drops held requests."""
        self._call("reset")

    def advance(self, seconds):
        self._call("advance", seconds=seconds)

    def sandboxes(self, active=True):
        """Those that have not ended, or with `active=False` all of them."""
        return self._call("sandboxes", active=active)

    def networks(self):
        return self._call("networks")

    def checkpoints(self):
        return self._call("checkpoints")

    def requests(self, route=None):
        """In order of arrival. `status` is None for one that has had no reply."""
        return self._call("requests", route=route)

    def lose_node(self, sandbox_id, error_type="NODE_FAILURE"):
        self._call("lose_node", sandbox_id=sandbox_id, error_type=error_type)

    def pause(self, sandbox_id):
        """Only its status changes, for which its gateway refuses every call."""
        self._call("pause", sandbox_id=sandbox_id)

    def cut_streams(self, sandbox_id):
        self._call("cut_streams", sandbox_id=sandbox_id)

    def configure(self, **settings):
        """`settings.py` lists them."""
        self._call("configure", **settings)

    def inject(self, route, fault, times=1, skip=0, match=None):
        """Spoils `times` requests (None: all) after `skip` good ones. The fault is one of:

        an HTTP status  refuse, without acting
        cut             act, then drop the connection
        stall           hold until `reset`, without acting
        stall_after     act, then hold the reply until `release`
        late            act only at `release`, even if the client has gone
        missing_output  a stream skips its data, and a file is not found

        `match` is looked for in a command and its env values, a file's path, or a JSON body.
        """
        self._call("inject", route=route, fault=fault, times=times, skip=skip, match=match)

    def release(self):
        """Returns once the requests held so far have been acted on."""
        self._call("release")
