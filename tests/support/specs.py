"""What the tests run on. `make images` makes the images."""

import pytest

import anyruntime as ar
from anyruntime.testing import matrix

DEBIAN = "anyruntime-test:debian"
BUSYBOX = "anyruntime-test:busybox"

DOCKER = ar.DockerConfig(image=DEBIAN, guest_image=DEBIAN, pull="never")
BARE_DOCKER = ar.DockerConfig(image=BUSYBOX, guest_image=DEBIAN, pull="never", network="none")
SPECS = [ar.SubprocessConfig(), DOCKER]


def on_every_backend(needs=()):
    return pytest.mark.parametrize("spec", matrix(needs, specs=SPECS))


def source_of(spec):
    """The spec as an expression, for a harness in another process."""
    options = {key: getattr(spec, key) for key in spec.model_fields_set}
    return f"ar.{type(spec).__name__}(**{options!r})"
