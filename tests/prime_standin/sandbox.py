"""One sandbox's life: provisioning, expiry and end."""

import asyncio
import math
import uuid

from .cloud import timestamp
from .egress import Egress
from .errors import Gone


class BootFailure(Exception):
    """Its arguments are the error type and the message."""


class Sandbox:
    def __init__(self, cloud, request, origin):
        self.cloud, self.request = cloud, request
        self.origin = self.tip = origin  # Checkpoints: the one it started from, and its newest.
        self.image = origin.sandbox.image if origin else request["docker_image"]
        self.disk_gb = origin.sandbox.disk_gb if origin else request.get("disk_size_gb", 5)
        self.id = uuid.uuid4().hex[:24]
        self.labels = request.get("labels", [])
        self.team_id = request.get("team_id") or None
        self.env = request.get("environment_vars", {}) | request.get("secrets", {})
        self.egress = Egress(
            {key: request.get(f"network_{key}") for key in ("allowlist", "denylist", "rules")}
        )
        self.status, self.deleted = "PENDING", False
        self.error_type = self.error_message = self.termination_reason = None
        self.created_at = self.active_at = cloud.now()
        self.built_at = self.created_at + cloud.settings.image_build_seconds
        self.ready_at = self.built_at + cloud.settings.provision_seconds
        self.started_at = self.ended_at = None
        self.jobs, self.sessions, self.running, self.streams = {}, {}, set(), set()
        self.guest = cloud.make_guest(self)
        self.changing = asyncio.Lock()

    @property
    def active(self):
        return self.ended_at is None

    @property
    def pending_image_build_id(self):
        return f"build-{self.id}" if self.status == "PENDING" else None

    def touch(self):
        self.active_at = self.cloud.now()

    def _lifetime_ends_at(self):
        minutes = self.request.get("timeout_minutes", 60)
        return self.started_at + minutes * 60 if minutes > 0 else math.inf

    def _idle_ends_at(self):
        if any(command.holds_idle for command in self.running):
            self.touch()
        return self.active_at + self.request.get("idle_timeout_minutes", math.inf) * 60

    def is_due(self):
        if self.changing.locked():
            return True
        if self.status != "RUNNING":
            return self.active
        ends_at = min(self._lifetime_ends_at(), self._idle_ends_at())
        return min(ends_at, self.egress.applies_at) <= self.cloud.now()

    async def catch_up(self):
        """Does what the clock says should have happened by now."""
        async with self.changing:
            now = self.cloud.now()
            try:
                if self.status == "PENDING" and now >= self.built_at:
                    self.status = "PROVISIONING"
                if self.status == "PROVISIONING" and now >= self.ready_at:
                    await self.guest.boot()
                    self.status = "RUNNING"
                    self.started_at = self.active_at = self.ready_at
                if self.status == "RUNNING" and now >= self.egress.applies_at:
                    self.egress.apply()
                    await self.guest.apply_egress()
                if self.status == "RUNNING":
                    await self._expire(now)
            except BootFailure as failure:
                await self._end("ERROR", *failure.args)
            except Gone:
                await self._end("ERROR", "SANDBOX_UNRESPONSIVE")

    async def _expire(self, now):
        settings = self.cloud.settings
        if settings.running_job_holds_idle and self._idle_ends_at() <= now:
            self.active_at = max(self.active_at, await self.guest.jobs_last_ran_at())
        idle, lifetime = self._idle_ends_at(), self._lifetime_ends_at()
        if min(idle, lifetime) > now:
            return
        if idle < lifetime and settings.idle_report == "TERMINATED":
            self.termination_reason = "idle_timeout"
            await self._end("TERMINATED", at=idle)
        else:
            await self._end("TIMEOUT", "TIMEOUT", at=min(idle, lifetime))

    async def end(self, status, error_type=None, message=None):
        async with self.changing:
            if self.active:
                await self._end(status, error_type, message)

    async def _end(self, status, error_type=None, message=None, at=None):
        self.status, self.error_type, self.error_message = status, error_type, message
        self.ended_at = at or self.cloud.now()
        self.cut_streams()
        self.sessions.clear()
        for network in self.cloud.networks.values():
            network.members.pop(self.id, None)
        await self.guest.destroy()

    async def delete(self):
        self.deleted = True
        await self.end("TERMINATED")
        self.status = "TERMINATED"

    def cut_streams(self):
        for stream in list(self.streams):
            stream.cut()

    def describe(self):
        request = self.request
        return {
            "id": self.id,
            "name": request["name"],
            "dockerImage": self.image,
            "cpuCores": request.get("cpu_cores", 1),
            "memoryGB": request.get("memory_gb", 1),
            "diskSizeGB": self.disk_gb,
            "diskMountPath": "/",
            "gpuCount": request.get("gpu_count", 0),
            "gpuType": request.get("gpu_type"),
            "vm": True,
            "networkAllowlist": self.egress.wanted["allowlist"],
            "networkDenylist": self.egress.wanted["denylist"],
            "status": self.status,
            "timeoutMinutes": request.get("timeout_minutes", 60),
            "idleTimeoutMinutes": request.get("idle_timeout_minutes"),
            "terminationReason": self.termination_reason,
            "environmentVars": request.get("environment_vars"),
            "secrets": dict.fromkeys(request.get("secrets", ()), "***"),
            "labels": self.labels,
            "createdAt": timestamp(self.created_at),
            "updatedAt": timestamp(self.ended_at or self.started_at or self.created_at),
            "startedAt": timestamp(self.started_at),
            "terminatedAt": timestamp(self.ended_at),
            "errorType": self.error_type,
            "errorMessage": self.error_message,
            "teamId": self.team_id,
            "region": request.get("region"),
            "pendingImageBuildId": self.pending_image_build_id,
        }
