"""Give a file its owner, mode, extended attributes and time, and read overlayfs's marks."""

import errno
import os
import stat

OVERLAY_PREFIX = "user.overlay."
OPAQUE = OVERLAY_PREFIX + "opaque"
OPEN_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_KEPT = ("user.", "security.capability", "system.posix_acl_")
# The file system, the kind of file or the id mapping may have no place for an attribute.
_NO_PLACE = (errno.ENOTSUP, errno.EPERM, errno.EINVAL, errno.ERANGE, errno.E2BIG)


class Attributes:
    def __init__(
        self, mode: int, uid: int, gid: int, time_ns: int, extended: dict[str, bytes]
    ) -> None:
        self.mode, self.uid, self.gid = mode, uid, gid
        self.time_ns, self.extended = time_ns, extended

    @classmethod
    def of(cls, status: os.stat_result, fd: int | None = None) -> "Attributes":
        """Only with `fd` are the extended attributes read."""
        extended = {} if fd is None else _read_extended(fd)
        return cls(status.st_mode, status.st_uid, status.st_gid, status.st_mtime_ns, extended)

    def give_to(self, file: int | str, folder: int | None = None) -> None:
        """The owner comes first, as a change of it clears setuid bits and capabilities."""
        follow = isinstance(file, int)  # Python demands this for a descriptor.
        os.chown(file, self.uid, self.gid, dir_fd=folder, follow_symlinks=follow)
        if not stat.S_ISLNK(self.mode):
            os.chmod(file, stat.S_IMODE(self.mode), dir_fd=folder)
        for name, value in self.extended.items():
            try:
                os.setxattr(file, name, value, follow_symlinks=follow)
            except OSError as error:
                if error.errno not in _NO_PLACE or name == OPAQUE:
                    raise
        os.utime(file, ns=(self.time_ns, self.time_ns), dir_fd=folder, follow_symlinks=follow)


def is_kept(name: str) -> bool:
    """Whether an extended attribute belongs to the file, and not to overlayfs or the host."""
    return name.startswith(_KEPT) and not name.startswith(OVERLAY_PREFIX)


def _read_extended(fd: int) -> dict[str, bytes]:
    found = {}
    for name in os.listxattr(fd):
        # Under the doubled prefix, overlayfs keeps the marks that a sandbox has set itself.
        if is_kept(name) or name == OPAQUE or name.startswith(OVERLAY_PREFIX + "overlay."):
            try:
                found[name] = os.getxattr(fd, name)
            except OSError as error:
                if error.errno not in (errno.ENODATA, errno.EOVERFLOW):
                    raise
    return found


def is_whiteout(status: os.stat_result) -> bool:
    return stat.S_ISCHR(status.st_mode) and status.st_rdev == 0


def make_whiteout(name: str, folder: int | None = None) -> None:
    os.mknod(name, stat.S_IFCHR, 0, dir_fd=folder)
