"""Look at the layers below the one that is being unpacked, as overlayfs would merge them."""

import os
import stat

from .attributes import OPAQUE, OPEN_FOLDER, Attributes, is_whiteout


class Lower:
    """One folder of the merged layers. It holds a descriptor for each, the top one first."""

    def __init__(self, folders: list[int]) -> None:
        self._folders = folders

    def close(self) -> None:
        for fd in self._folders:
            os.close(fd)

    def names(self) -> set[str]:
        return {name for fd in self._folders for name in os.listdir(fd)}

    def has(self, name: str) -> bool:
        for fd in self._folders:
            if status := _status(name, fd):
                return not is_whiteout(status)
        return False

    def attributes(self) -> Attributes | None:
        if not self._folders:
            return None
        found = Attributes.of(os.fstat(self._folders[0]), self._folders[0])
        found.extended.pop(OPAQUE, None)
        return found

    def inside(self, name: str) -> "Lower":
        """Return a folder in this one. It is empty if there is none, and no link is followed."""
        folders = []
        for fd in self._folders:
            if status := _status(name, fd):
                if not stat.S_ISDIR(status.st_mode):
                    break
                folders.append(os.open(name, OPEN_FOLDER, dir_fd=fd))
                if OPAQUE in os.listxattr(folders[-1]):
                    break
        return Lower(folders)


def _status(name: str, folder: int) -> os.stat_result | None:
    try:
        return os.stat(name, dir_fd=folder, follow_symlinks=False)
    except FileNotFoundError:
        return None
