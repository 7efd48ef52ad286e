"""What the tests run on. `make images` makes the images."""

import os
from unittest import mock

import pytest

import anyruntime as ar
from anyruntime.testing import matrix

DEBIAN = "anyruntime-test:debian"
BUSYBOX = "anyruntime-test:busybox"

DOCKER = ar.DockerConfig(image=DEBIAN, guest_image=DEBIAN, pull="never")
BARE_DOCKER = ar.DockerConfig(image=BUSYBOX, guest_image=DEBIAN, pull="never", network="none")
# Only a throwaway engine has it.
GVISOR = ar.create(DOCKER, oci_runtime="runsc", network="none").config
PRIME = ar.PrimeConfig(image=DEBIAN)
BARE_PRIME = ar.PrimeConfig(image="anyruntime-test:bash", guest_image=DEBIAN)
BUBBLEWRAP = ar.BubblewrapConfig(image=DEBIAN, guest_image=DEBIAN, pull="never")
BARE_BUBBLEWRAP = ar.create(BUBBLEWRAP, image=BUSYBOX, network="none").config
SPECS = [ar.SubprocessConfig(), DOCKER, BUBBLEWRAP]


def on_standin(make_params, *args, **kwargs):
    """`matrix` or `cells`, with the stand-in for each test."""
    with mock.patch.dict(os.environ, CI="true"):  # Or they would ask the real service first.
        params = make_params(*args, **kwargs)
    marks = (pytest.mark.prime_standin, pytest.mark.docker)
    return [pytest.param(*p.values, id=p.id, marks=[*p.marks, *marks]) for p in params]


def on_channel_backends(needs=()):
    return pytest.mark.parametrize("spec", matrix(needs, specs=SPECS))


def on_containers(needs=(), bare=False, with_prime=False):
    """On Docker and on bubblewrap, in an image with no Python if `bare`."""
    specs = [BARE_DOCKER, BARE_BUBBLEWRAP] if bare else [DOCKER, BUBBLEWRAP]
    hosted = on_standin(matrix, needs, specs=[PRIME]) if with_prime else []
    return pytest.mark.parametrize("spec", [*matrix(needs, specs=specs), *hosted])


def on_every_backend(needs=()):
    params = [*matrix(needs, specs=SPECS), *on_standin(matrix, needs, specs=[PRIME])]
    return pytest.mark.parametrize("spec", params)


def source_of(spec):
    """The spec as an expression, for a harness in another process."""
    options = {key: getattr(spec, key) for key in spec.model_fields_set}
    return f"ar.{type(spec).__name__}(**{options!r})"
