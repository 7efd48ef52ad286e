"""A sandbox keeps the record for its next harness, but can neither read nor change it."""

import base64
import random

import pytest

from anyruntime._kit.keys import Secret

seeded = pytest.mark.parametrize("seed", range(5))


@seeded
def test_a_record_comes_back_as_it_was_sealed(seed):
    rng, secret = random.Random(seed), Secret.new()
    for size in (0, 1, *(rng.randrange(5000) for _ in range(50))):
        record = {"text": "".join(chr(rng.randrange(0xD000)) for _ in range(size)), "n": [size]}
        assert Secret(secret.label).unseal(secret.seal(record)) == record


@seeded
def test_any_change_breaks_the_seal(seed):
    rng, secret = random.Random(seed), Secret.new()
    sealed = base64.b64decode(secret.seal({"network": "none"}))
    for at, byte in enumerate(sealed):
        flipped = sealed[:at] + bytes([byte ^ 1 << rng.randrange(8)]) + sealed[at + 1 :]
        for changed in (flipped, sealed[:at], sealed[at + 1 :], sealed + rng.randbytes(at + 1)):
            with pytest.raises(ValueError, match="seal is broken"):
                secret.unseal(base64.b64encode(changed).decode())


@pytest.mark.parametrize("text", ["", "a", "é", "\ud800", "{}", "=" * 99])
def test_text_that_is_no_record_is_a_value_error(text):
    with pytest.raises(ValueError):
        Secret.new().unseal(text)


def test_what_a_sandbox_holds_neither_opens_nor_seals_a_record():
    secret, record = Secret.new(), {"env": {"TOKEN": "hunter2"}}
    first, second = (base64.b64decode(secret.seal(record)) for _ in range(2))
    assert b"hunter2" not in first
    assert first[-20:] != second[-20:], "a mask was used twice"
    assert secret.label.partition(":")[2] not in secret.door_key + repr(secret)
    for other in (Secret(secret.door_key), Secret.new()):
        assert other.door_key != secret.door_key
        with pytest.raises(ValueError):
            secret.unseal(other.seal(record))
        with pytest.raises(ValueError):
            other.unseal(secret.seal(record))


def test_only_a_secret_of_this_version_fits():
    ours = Secret.new()
    assert ours.fits_our_guest
    for label in ("", "x" + ours.label, ours.label.replace(":", "0:")):
        assert not Secret(label).fits_our_guest
