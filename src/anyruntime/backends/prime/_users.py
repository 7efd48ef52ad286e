"""Who calls act as. Each way of becoming a user is tried out before it is relied on."""

from __future__ import annotations

import asyncio
from contextlib import suppress

from ..._channel.failures import cannot_switch, unknown_user
from ..._guest import users
from ..errors import Unsupported
from ._helper import Helper, Identity, NoReply
from ._lanes import Value


class Users:
    def __init__(self, helper: Helper, default: Identity) -> None:
        self._helper, self._default = helper, default
        self._known: dict[str, Identity] = {}
        self._bare: dict[str, Identity] = {}
        self._finding = asyncio.Lock()

    async def identity(self, user: str | None) -> Identity:
        if user is None:
            return self._default
        if user in self._known:
            return self._known[user]
        async with self._finding:
            return self._known.get(user) or await self._find(user)

    async def admit(self, identity: Identity) -> None:
        helper = self._helper
        if identity.uid != helper.controller.uid:
            arguments: dict[str, Value] = {"owner": identity.uid, "secret": helper.secret(identity)}
            if not (await helper.ask(helper.controller, "admit", arguments)).is_whole:
                raise helper.sandbox.no_room("nothing was done")

    async def _find(self, user: str) -> Identity:
        reply = await self._helper.ask(self._helper.controller, "accounts")
        passwd, group = (text.decode(errors="replace") for text in (reply.stdout, reply.stderr))
        try:
            wanted = users.look_up(user, users.parse_table(passwd, 6), users.parse_table(group, 4))
        except users.NoSuchUser:
            raise unknown_user(self._helper.sandbox.name, user) from None
        # A bare uid is looked up each time, as it may be given an account later.
        found = self._known if "USER" in wanted.env else self._bare
        found[user] = found.get(user) or await self._verified(user, wanted)
        return found[user]

    async def _verified(self, user: str, wanted: users.Identity) -> Identity:
        if (wanted.uid, wanted.gid) == (self._default.uid, self._default.gid):
            return self._default
        for way in self._ways(wanted, has_group=":" in user):
            if await self._gives(way, wanted):
                await self.admit(way)
                return way
        raise cannot_switch(
            self._helper.sandbox.name,
            user,
            "Prime switches only to named accounts, and an older sandbox not at all. "
            "Anything else takes root and util-linux's `setpriv` in the image.",
        )

    def _ways(self, wanted: users.Identity, has_group: bool) -> list[Identity]:
        account, controller = wanted.env.get("USER"), self._helper.controller
        ways = []
        if account and not has_group:
            ways.append(Identity(uid=wanted.uid, gid=wanted.gid, account=account))
        if controller.uid == 0:
            groups = "--init-groups" if ways else "--clear-groups"
            prefix = (
                *(self._helper.program("env"), "-u", "USER", "-u", "LOGNAME"),
                self._helper.program("setpriv"),
                *(f"--reuid={wanted.uid}", f"--regid={wanted.gid}", groups),
            )
            ways.append(
                Identity(
                    uid=wanted.uid,
                    gid=wanted.gid,
                    account=controller.account,
                    prefix=prefix,
                    env=wanted.env,
                )
            )
        return ways

    async def _gives(self, way: Identity, wanted: users.Identity) -> bool:
        with suppress(Unsupported, NoReply):
            reply = await self._helper.ask(way, "identify")
            allowed = {*map(str, wanted.groups)}
            return reply.word(1) == str(wanted.gid) and allowed >= {*reply.header[2:]}
        return False
