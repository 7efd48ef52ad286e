"""Calls with which harnesses take a sandbox over, and leave it."""

from __future__ import annotations

from .call import Call, Refusal
from .framing import MAX_GUEST_MESSAGE, Message
from .sandbox import Expired

_LOOK_AGAIN = 0.05


class _OwnersCall(Call):
    is_activity = False

    def begin(self, request: Message) -> None:
        if self.harness is not self.sandbox.owner:
            raise Refusal("not_owner")
        self.act(request)
        self.finish({})

    def act(self, request: Message) -> None:
        raise NotImplementedError


class Remember(_OwnersCall):
    """Keeps what the next harness needs. A sandbox lingers only from then on."""

    def act(self, request: Message) -> None:
        sandbox = self.sandbox
        sandbox.record, sandbox.linger = request["record"], request["linger"]
        sandbox.visitor_env = request["visitor_env"]


class SetLifetime(_OwnersCall):
    def act(self, request: Message) -> None:
        self.sandbox.set_lifetime(request["seconds"])


class End(_OwnersCall):
    """Ends the sandbox at once, where the end of its stream would leave it waiting."""

    def act(self, request: Message) -> None:
        raise Expired("host_gone", "stopped")


class CheckDoor(Call):
    is_activity = False

    def begin(self, request: Message) -> None:
        assert self.sandbox.door
        self.finish({"is_shut": self.sandbox.door.is_shut()})


class Leave(Call):
    is_activity = False

    def begin(self, request: Message) -> None:
        self.finish({})
        self.wire.mute()  # A command that loses its input must not report a result.
        self.harness.resume_within = None
        self.sandbox.release(self.harness)


class _WaitingCall(Call):
    is_activity = False

    def look_again(self, request: Message) -> None:
        self.sandbox.loop.set_timer(self, _LOOK_AGAIN, lambda: self.attempt(self.begin, request))

    def release(self) -> None:
        self.sandbox.loop.clear_timer(self)


class Recall(_WaitingCall):
    """Returns a piece of the record, once the first harness has left one."""

    def begin(self, request: Message) -> None:
        record, at = self.sandbox.record, request["offset"]
        if record is None:
            self.look_again(request)
        else:
            self.finish({"piece": record[at : at + MAX_GUEST_MESSAGE // 2], "size": len(record)})


class Claim(_WaitingCall):
    """Makes the caller the owner if there is none.

    An owner whose stream is cut may yet come back. The caller waits to see, unless it knows that
    the owner has gone.
    """

    def begin(self, request: Message) -> None:
        sandbox, owner = self.sandbox, self.sandbox.owner
        self.harness.expect_beats(request["orphan_timeout"])
        if owner and owner.number == request["gone_owner"]:
            owner.dismiss()
        elif owner and owner.wire.is_cut and not owner.parks:
            self.look_again(request)
            return
        if sandbox.owner is None:
            sandbox.set_owner(self.harness)
        is_owner = sandbox.owner is self.harness
        self.finish({"is_owner": is_owner, "lifetime": sandbox.lifetime_left()})
