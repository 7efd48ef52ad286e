"""The gateway's file routes."""

import contextlib
import errno

from .cloud import timestamp
from .errors import Refusal

MAX_UPLOAD_BYTES = 16 << 20
MAX_READ_BYTES = 10 << 20
STATUSES = {errno.ENOENT: 404, errno.EACCES: 403, errno.ENOSPC: 507}


@contextlib.contextmanager
def _refusing_os_errors():
    try:
        yield
    except OSError as error:
        raise Refusal(STATUSES.get(error.errno, 400), error.strerror) from None


async def upload(cloud, call):
    path = call.query["path"]
    if call.body is None:
        raise Refusal(400, "The form has no file")
    if len(call.body) > MAX_UPLOAD_BYTES:
        raise Refusal(413, "The file is over 16 MiB")
    with _refusing_os_errors():
        await call.sandbox.guest.write_file(path, call.body)
    size = len(call.body)
    return {"success": True, "path": path, "size": size, "timestamp": timestamp(cloud.now())}


async def download(cloud, call, limit=-1):
    if call.fault == "missing_output":
        raise Refusal(404, "No such file")
    with _refusing_os_errors():
        return await call.sandbox.guest.read_file(call.query["path"], limit)


async def read_file(cloud, call):
    """As on Prime's VMs, `offset` and `length` are ignored."""
    data = await download(cloud, call, MAX_READ_BYTES + 1)
    if len(data) > MAX_READ_BYTES:
        raise Refusal(413, "The file is over 10 MiB")
    return {"content": data.decode(errors="replace"), "size": len(data)}


ROUTES = [
    ("POST", "/upload", upload),
    ("GET", "/download", download),
    ("GET", "/read-file", read_file),
]
