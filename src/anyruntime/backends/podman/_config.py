"""The options of the Podman backend. Stored pickles name this module, so it must stay."""

from typing import Annotated, ClassVar

from .. import Capability
from ..docker import DockerConfig
from ..errors import cannot_honour
from ..options import Lowered, Roles, Text

# Podman's Docker API may take these and do nothing, so they wait for a proof.
_UNPROVEN = ("gpu", "disk_gb", "oci_runtime")


class PodmanConfig(DockerConfig):
    """The Podman backend has Docker's options, with another way to name the engine."""

    _roles: ClassVar[Roles] = {"access": ("podman_host",)}

    type: Annotated[str, Lowered] = "podman"
    podman_host: Text | None = None
    # As class variables, they are options no longer.
    docker_host: ClassVar[None] = None  # type: ignore[misc]
    docker_context: ClassVar[None] = None  # type: ignore[misc]

    def _check_compose(self) -> None:
        """Compose is refused whole, so advice on its options would mislead."""

    def _needs(self) -> dict[str, Capability]:
        for option in _UNPROVEN:
            if getattr(self, option) is not None:
                raise cannot_honour(self.type, option, "Drop it, or use Docker")
        return super()._needs()
