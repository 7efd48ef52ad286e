"""The platform's sandbox routes, with the limits that the SDK leaves to the server."""

import asyncio
import uuid

from .checkpoint_routes import to_restore
from .cloud import timestamp
from .errors import Gone, Refusal, require
from .sandbox import Sandbox


def _check_create(body):
    if not body.get("vm"):
        raise Refusal(410, "Only VM sandboxes are offered")
    require(1 <= len(body.get("name", "")) <= 100, "name", "must have 1 to 100 characters")
    require(body.get("docker_image") or body.get("checkpoint_id"), "docker_image", "is required")
    require(body.get("cpu_cores", 1) in range(1, 17), "cpu_cores", "must be whole, from 1 to 16")
    require(0 < body.get("memory_gb", 1) <= 64, "memory_gb", "must be above 0, up to 64")
    require(0 < body.get("disk_size_gb", 5) <= 1000, "disk_size_gb", "must be above 0, up to 1000")
    require(0 <= body.get("gpu_count", 0) <= 8, "gpu_count", "must be from 0 to 8")
    require(body.get("timeout_minutes") != 0, "timeout_minutes", "must not be 0")
    idle = body.get("idle_timeout_minutes", 1)
    require(1 <= idle <= 1440, "idle_timeout_minutes", "must be from 1 to 1440")
    key = body.get("idempotency_key", "-")
    require(1 <= len(key) <= 128, "idempotency_key", "must have 1 to 128 characters")


def _issue_token(cloud, sandbox):
    token, expires_at = uuid.uuid4().hex, cloud.now() + cloud.settings.token_seconds
    cloud.tokens[sandbox.id, token] = expires_at
    return {
        "gateway_url": f"{cloud.url}/gateway",
        "user_ns": "user",
        "job_id": sandbox.id,
        "token": token,
        "expires_at": timestamp(expires_at),
    }


async def create(cloud, call):
    _check_create(call.body)
    key = call.body.get("idempotency_key") or uuid.uuid4().hex
    if not (sandbox := cloud.idempotency_keys.get(key)):
        sandbox = Sandbox(cloud, call.body, to_restore(cloud, call.body))
        cloud.sandboxes[sandbox.id] = cloud.idempotency_keys[key] = sandbox
    call.entry["sandbox"] = sandbox.id
    await sandbox.catch_up()
    return sandbox.describe() | {"gatewayAuth": _issue_token(cloud, sandbox)}


async def get(cloud, call):
    if cloud.now() > (call.sandbox.ended_at or cloud.now()) + 7 * 86400:
        raise Refusal(404, "Sandbox not found")  # Its record has been archived.
    return call.sandbox.describe()


async def set_timeout(cloud, call):
    """It replaces the total lifetime, which counts from the start."""
    sandbox, minutes = call.sandbox, call.body["timeout_minutes"]
    require(minutes != 0, "timeout_minutes", "must not be 0")
    if not sandbox.active or 0 < minutes * 60 < cloud.now() - (sandbox.started_at or cloud.now()):
        raise Refusal(409, "That deadline has passed")
    sandbox.request["timeout_minutes"] = minutes
    return sandbox.describe()


async def delete(cloud, call):
    if call.sandbox.deleted:
        raise Refusal(404, "Sandbox not found")
    await call.sandbox.delete()
    return {"status": "deleted"}


def _matches(sandbox, team_id, labels):
    return sandbox.team_id == (team_id or None) and set(labels) <= set(sandbox.labels)


async def list_(cloud, call):
    query = call.query
    per_page = int(query.get("per_page", 50))
    require(1 <= per_page <= 1000, "per_page", "must be from 1 to 1000")
    per_page = min(per_page, cloud.settings.max_per_page)
    found = [
        (position, sandbox)
        for position, sandbox in enumerate(cloud.sandboxes.values())
        if position >= int(query.get("cursor", 0))
        and _matches(sandbox, query.get("team_id"), query.getall("labels", ()))
        and (sandbox.active or query.get("is_active") != "true")
        and query.get("status", sandbox.status) == sandbox.status
    ]
    has_next = len(found) > per_page
    return {
        "sandboxes": [sandbox.describe() for _, sandbox in found[:per_page]],
        "page": 1,
        "per_page": per_page,
        "has_next": has_next,
        "total": None if "cursor" in query else len(found),
        "next_cursor": str(found[per_page][0]) if has_next else None,
    }


async def bulk_delete(cloud, call):
    """With neither ids nor labels it deletes everything, as the platform does."""
    ids, labels = call.body.get("sandbox_ids", []), call.body.get("labels", [])
    require(len(ids) <= 500, "sandbox_ids", "must have at most 500 entries")
    require(len(labels) <= 50, "labels", "must have at most 50 entries")
    kept = {key: sandbox for key, sandbox in cloud.sandboxes.items() if not sandbox.deleted}
    ids = ids or [key for key in kept if _matches(kept[key], call.body.get("team_id"), labels)]
    succeeded = [key for key in ids if key in kept]
    await asyncio.gather(*(kept[key].delete() for key in succeeded))
    failed = [{"sandbox_id": key, "error": "Sandbox not found"} for key in ids if key not in kept]
    return {"succeeded": succeeded, "failed": failed, "message": f"Deleted {len(succeeded)}"}


async def _batch(cloud, call, field, look_up):
    if not cloud.settings.batch_routes:
        raise Refusal(404, "Not Found")
    require(1 <= len(call.body[field]) <= 100, field, "must have 1 to 100 entries")
    rows = [await look_up(entry) for entry in call.body[field]]
    return {
        "statuses": [row for row in rows if "code" not in row],
        "errors": [row for row in rows if "code" in row],
    }


async def status_batch(cloud, call):
    async def look_up(sandbox_id):
        if not (sandbox := cloud.sandboxes.get(sandbox_id)):
            return {"sandbox_id": sandbox_id, "code": "NOT_FOUND", "message": "Sandbox not found"}
        fields = ("status", "error_type", "error_message", "pending_image_build_id")
        return {"sandbox_id": sandbox_id} | {field: getattr(sandbox, field) for field in fields}

    return await _batch(cloud, call, "sandbox_ids", look_up)


async def job_batch(cloud, call):
    async def look_up(job):
        if not (sandbox := cloud.sandboxes.get(job["sandbox_id"])):
            return job | {"code": "NOT_FOUND", "message": "Sandbox not found"}
        try:
            if sandbox.status != "RUNNING":
                raise Gone
            state = await sandbox.guest.job_state(job["job_id"])
        except Gone:
            return job | {"code": "NOT_RUNNING", "message": "Sandbox is not running"}
        if cloud.settings.job_polls_reset_idle:
            sandbox.touch()
        if state == "lost" and cloud.settings.batch_notices_lost_jobs:
            return job | {"code": "RUNTIME_ERROR", "message": "The job left no exit code"}
        completed = isinstance(state, int)
        return job | {"completed": completed, "exit_code": state if completed else None}

    return await _batch(cloud, call, "jobs", look_up)


async def auth(cloud, call):
    return _issue_token(cloud, call.sandbox)


async def error_context(cloud, call):
    described = call.sandbox.describe()
    return {field: described[field] for field in ("status", "errorType", "errorMessage")}


async def get_egress(cloud, call):
    return call.sandbox.egress.describe()


async def set_egress(cloud, call):
    if not call.sandbox.active:
        raise Refusal(409, "Sandbox is not running")
    policy = {key: call.body.get(key) for key in ("allowlist", "denylist", "rules")}
    call.sandbox.egress.replace(policy, cloud.now() + cloud.settings.policy_delay)
    await call.sandbox.catch_up()
    return call.sandbox.egress.describe()


ROUTES = [
    ("POST", "", create),
    ("GET", "", list_),
    ("DELETE", "", bulk_delete),
    ("POST", "/status:batchGet", status_batch),
    ("POST", "/background-jobs/status:batchGet", job_batch),
    ("GET", "/{sandbox}", get),
    ("DELETE", "/{sandbox}", delete),
    ("PUT", "/{sandbox}/timeout", set_timeout),
    ("POST", "/{sandbox}/auth", auth),
    ("GET", "/{sandbox}/error-context", error_context),
    ("GET", "/{sandbox}/egress-policy", get_egress),
    ("PUT", "/{sandbox}/egress-policy", set_egress),
]
