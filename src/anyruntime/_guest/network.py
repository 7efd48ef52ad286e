"""Calls that keep a sandbox usable while it has no route."""

from __future__ import annotations

import os

from .call import Call
from .framing import Message
from .network_files import NetworkFiles, addresses_in_hosts

_MAX_ADDRESSES = 16


class _NetworkCall(Call):
    is_activity = False  # What a sandbox looks up or dials itself does not keep it up.


class OwnNames(_NetworkCall):
    """Returns the hostname, and the addresses that /etc/hosts has for it or for another `name`."""

    def begin(self, request: Message) -> None:
        hostname = os.uname()[1]
        addresses = addresses_in_hosts(request.get("name") or hostname)[:_MAX_ADDRESSES]
        self.finish({"hostname": hostname, "addresses": [text[:64] for text in addresses]})


class SetUpNetwork(_NetworkCall):
    """Brings the files and the resolver to the given state, from any other."""

    def begin(self, request: Message) -> None:
        files, resolver = NetworkFiles(request["mounts"]), self.sandbox.resolver
        files.set_proxy(request["variables"])
        has_resolver = True
        if request["owns_names"]:
            is_restricted, neighbours = request["is_restricted"], request["neighbours"]
            files.set_hostname(is_restricted and not neighbours)
            listens = resolver.configure(request["asks_host"], neighbours if is_restricted else [])
            has_resolver = files.set_resolver(is_restricted, listens, bool(neighbours))
            if not has_resolver:
                resolver.configure(False, [])
        self.finish({"has_resolver": has_resolver})


class NextLookup(_NetworkCall):
    """Waits for a name that a command looks up. The harness has one waiting at a time."""

    def begin(self, request: Message) -> None:
        self.sandbox.resolver.on_unasked = self._take
        if self.sandbox.resolver.unasked:
            self._take()

    def _take(self) -> None:
        self.finish({"name": self.sandbox.resolver.unasked.pop(0)})

    def release(self) -> None:
        if self.sandbox.resolver.on_unasked == self._take:
            self.sandbox.resolver.on_unasked = None


class AnswerLookup(_NetworkCall):
    def begin(self, request: Message) -> None:
        self.sandbox.resolver.answer(request["name"], request["address"], request["has_failed"])
        self.finish({})
