"""The faults that a test has asked for, and the requests that they hold."""

import asyncio

NAMED_FAULTS = ("cut", "stall", "stall_after", "late", "missing_output")


class Faults:
    def __init__(self):
        self._rules = []
        self._held = {}
        self._abandoned = asyncio.Event()

    def add(self, route, fault, times, skip, match):
        self._rules.append(
            {"route": route, "fault": fault, "times": times, "skip": skip, "match": match}
        )

    def take(self, route, texts):
        for rule in self._rules:
            if rule["route"] not in (route, "*") or rule["times"] == 0:
                continue
            if rule["match"] is not None and not any(rule["match"] in text for text in texts):
                continue
            if rule["skip"]:
                rule["skip"] -= 1
                continue
            if rule["times"] is not None:
                rule["times"] -= 1
            return rule["fault"]
        return None

    async def until_reset(self):
        await self._abandoned.wait()

    async def until_release(self):
        """False if a reset came first."""
        released = self._held[asyncio.current_task()] = asyncio.Future()
        return await released

    async def release(self):
        if tasks := self._wake(True):
            await asyncio.wait(tasks, timeout=30)

    def abandon(self):
        self._abandoned.set()
        self._wake(False)

    def _wake(self, released):
        held, self._held = self._held, {}
        for future in held.values():
            future.set_result(released)
        return list(held)
