"""The options of the Docker backend. Stored pickles name this module, so it must stay."""

from typing import Annotated, ClassVar, Self

from pydantic import model_validator

from ..._engine.config import ContainerConfig
from ..options import Lowered, Roles, Text


class DockerConfig(ContainerConfig):
    """These are the options of the Docker backend."""

    _roles: ClassVar[Roles] = {"access": ("docker_host", "docker_context")}

    type: Annotated[str, Lowered] = "docker"
    docker_host: Text | None = None
    docker_context: Text | None = None

    @model_validator(mode="after")
    def _one_engine(self) -> Self:
        if self.docker_host and self.docker_context:
            raise ValueError("give either docker_host or docker_context")
        return self
