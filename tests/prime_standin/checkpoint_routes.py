"""Checkpoints of a sandbox's root disk. A container's is an image."""

import uuid

from .cloud import timestamp
from .errors import Refusal, require


class Checkpoint:
    def __init__(self, cloud, sandbox, ttl):
        self.cloud, self.sandbox, self.id = cloud, sandbox, uuid.uuid4().hex[:24]
        self.created_at = cloud.now()
        self.durable_at = self.created_at + cloud.settings.checkpoint_seconds
        self.expires_at = ttl and self.created_at + ttl
        self.error, self.parent = cloud.settings.checkpoint_error, sandbox.tip
        self.depth = self.parent.depth + 1 if self.parent else 0
        self.disk = None

    @property
    def state(self):
        if (self.sandbox.ended_at or self.durable_at) < self.durable_at:
            return "FAILED"
        if self.cloud.now() < self.durable_at:
            return "PENDING"
        return "FAILED" if self.error else "DURABLE"

    @property
    def is_held(self):
        cloud = self.cloud
        users = (
            cloud.sandboxes.values() if cloud.settings.copies_hold_checkpoint else [self.sandbox]
        )
        return self.state == "PENDING" or any(
            user.tip is self
            and (user.active or cloud.now() < user.ended_at + cloud.settings.release_seconds)
            for user in users
        )

    def describe(self):
        return {
            "id": self.id,
            "sandbox_id": self.sandbox.id,
            "parent_id": self.parent and self.parent.id,
            "team_id": self.sandbox.team_id,
            "state": self.state,
            "depth": self.depth,
            "docker_image": self.sandbox.image,
            "disk_size_bytes": int(self.sandbox.disk_gb * 2**30),
            "error": self.error if self.state == "FAILED" else None,
            "expires_at": timestamp(self.expires_at),
            "created_at": timestamp(self.created_at),
            "updated_at": timestamp(self.created_at),
        }


def existing(cloud):
    return {
        key: checkpoint
        for key, checkpoint in cloud.checkpoints.items()
        if not checkpoint.expires_at or cloud.now() < checkpoint.expires_at
    }


def _find(cloud, checkpoint_id):
    if checkpoint := existing(cloud).get(checkpoint_id):
        return checkpoint
    raise Refusal(404, "Checkpoint not found")


def to_restore(cloud, body):
    """What a create starts from, if not from an image."""
    if "checkpoint_id" not in body:
        return None
    for field in ("docker_image", "disk_size_gb", "arch"):
        require(field not in body, field, "must be left out of a restore")
    checkpoint = _find(cloud, body["checkpoint_id"])
    if checkpoint.sandbox.team_id != (body.get("team_id") or None):
        raise Refusal(404, "Checkpoint not found")
    if checkpoint.state != "DURABLE":
        raise Refusal(409, "Checkpoint is not durable")
    return checkpoint


async def checkpoint(cloud, call):
    ttl = call.body.get("ttl_seconds")
    require(ttl is None or 60 <= ttl <= 365 * 86400, "ttl_seconds", "must be a minute to a year")
    async with call.sandbox.changing:
        if call.sandbox.status != "RUNNING":
            raise Refusal(409, "Sandbox is not running")
        made = Checkpoint(cloud, call.sandbox, ttl)
        made.disk = await call.sandbox.guest.save()
        cloud.checkpoints[made.id] = call.sandbox.tip = made
    return made.describe() | {"state": "PENDING"}


async def list_checkpoints(cloud, call):
    sandbox = call.sandbox
    return {"checkpoints": [c.describe() for c in existing(cloud).values() if c.sandbox is sandbox]}


async def list_all_checkpoints(cloud, call):
    query, start = call.query, int(call.query.get("cursor", 0))
    found = [
        checkpoint.describe()
        for checkpoint in existing(cloud).values()
        if checkpoint.sandbox.team_id == query.get("team_id")
        and query.get("sandbox_id") in (None, checkpoint.sandbox.id)
        and set(query.getall("labels", ())) <= set(checkpoint.sandbox.labels)
    ]
    end = start + cloud.settings.max_per_page
    return {"checkpoints": found[start:end], "next_cursor": str(end) if found[end:] else None}


async def get_checkpoint(cloud, call):
    return _find(cloud, call.request.match_info["checkpoint"]).describe()


async def checkpoint_batch(cloud, call):
    if not cloud.settings.batch_routes:
        raise Refusal(404, "Not Found")
    ids, known = call.body["checkpoint_ids"], existing(cloud)
    require(1 <= len(ids) <= 100, "checkpoint_ids", "must have 1 to 100 entries")
    missing = {"code": "NOT_FOUND", "message": "Checkpoint not found"}
    return {
        "checkpoints": [known[key].describe() for key in ids if key in known],
        "errors": [{"checkpoint_id": key} | missing for key in ids if key not in known],
    }


async def delete_checkpoint(cloud, call):
    """Its data stays until the stand-in is reset, as sandboxes and checkpoints may rest on it."""
    checkpoint = _find(cloud, call.request.match_info["checkpoint"])
    if checkpoint.is_held:
        raise Refusal(409, "Checkpoint is pending, or the active tip of a running sandbox")
    del cloud.checkpoints[checkpoint.id]
    return {}


ROUTES = [
    ("GET", "/checkpoints", list_all_checkpoints),
    ("POST", "/checkpoints:batchGet", checkpoint_batch),
    ("GET", "/checkpoints/{checkpoint}", get_checkpoint),
    ("DELETE", "/checkpoints/{checkpoint}", delete_checkpoint),
    ("POST", "/{sandbox}/checkpoints", checkpoint),
    ("GET", "/{sandbox}/checkpoints", list_checkpoints),
]
