"""A bad config is a clear error before anything starts."""

import math
import pickle
from datetime import timedelta

import pytest

import anyruntime as ar
from anyruntime._core.arguments import parse_duration


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"memroy_gb": 1}, "no option 'memroy_gb'. Did you mean 'memory_gb'"),
        ({"type": "subprocess"}, "cannot turn docker into another backend"),
        ({"memory_gb": -1}, "memory_gb: .* greater than 0"),
        ({"memory_gb": math.nan}, "memory_gb"),
        ({"memory_gb": 0.001}, "at least"),
        ({"cpus": True}, "cpus: must be a number"),
        ({"pids_limit": 1.5}, "pids_limit"),
        ({"lifetime": "10 fortnights"}, 'lifetime must be seconds .* like "10m"'),
        ({"lifetime": 0}, "lifetime: must be more than 0"),
        ({"start_timeout": None}, "start_timeout"),
        ({"image": " "}, "image: is empty"),
        ({"image": "../containers/x"}, "not an image name"),
        ({"image": "a", "dockerfile": "b"}, "either image or dockerfile"),
        ({"workdir": "relative"}, "workdir: must be an absolute path"),
        ({"user": "-1"}, "user must be"),
        ({"env": {"A": 1}}, r"env\['A'\] must be text"),
        ({"env": ["A=1"]}, "env must map"),
        ({"labels": {"Anyruntime.owner": "x"}}, "reserved"),
        ({"gpu": "A100:0"}, "A100:2"),
        ({"network": "host"}, '"open", "none" or a Network'),
        ({"network": {"alow": []}}, "Did you mean 'allow'"),
        ({"mounts": ["/a"]}, "source:target"),
        ({"mounts": ["/a:/x", "/b:/x/"]}, "target of its own"),
        ({"mounts": [{"source": "/a", "target": "/b", "readonly": False}]}, "'read_only'"),
    ],
    ids=str,
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises(ar.ConfigError, match=message) as caught:
        ar.create("docker", **options)
    assert isinstance(caught.value, ValueError)


@pytest.mark.parametrize("kind", [ar.Unsupported, ar.ConfigError])
def test_an_image_for_subprocess_names_the_backends_that_take_one(kind):
    with pytest.raises(kind, match=r"'image' needs .*task_images.* subprocess .* have it: docker"):
        ar.create("subprocess", image="debian")


@pytest.mark.parametrize("options", [{"mounts": "/a:/b"}, {"network": "none"}, {"user": "ghost"}])
def test_subprocess_ignores_no_option(options):
    with pytest.raises(ar.Unsupported):
        ar.create("subprocess", **options)


def test_a_bad_spec_or_requirement_is_named():
    with pytest.raises(ar.ConfigError, match="Did you mean 'docker'"):
        ar.create("dokcer")
    with pytest.raises(ar.ConfigError, match="spec cannot be dict"):
        ar.create({"type": "docker"})
    with pytest.raises(ar.ConfigError, match="Did you mean 'compose'"):
        ar.create("docker", require={"compse"})
    with pytest.raises(ar.Unsupported, match="user_switching"):
        ar.create("subprocess", require={ar.Capability.USER_SWITCHING})


def test_options_override_a_config_which_stays_as_it_was():
    base = ar.DockerConfig(image="a", cpus=2, mounts=["/a:/b:rw"], lifetime="1m")
    changed = ar.create(base, image="b").config
    assert (changed.image, changed.cpus, changed.lifetime, base.image) == ("b", 2, 60, "a")
    assert changed.mounts == (ar.Mount(source="/a", target="/b", read_only=False),)
    with pytest.raises(ValueError, match="frozen"):
        base.image = "c"


def test_a_config_can_be_stored_and_shows_no_variable():
    config = ar.DockerConfig(env={"KEY": "s3cret"}, mounts="/a:/b", network=ar.Network(allow="a"))
    assert pickle.loads(pickle.dumps(config)) == config
    assert ar.DockerConfig.model_validate_json(config.model_dump_json()) == config
    assert "s3cret" not in f"{config} {config!r}"


@pytest.mark.parametrize(
    ("value", "seconds"),
    [
        (1.5, 1.5),
        ("90", 90),
        (" 10M ", 600),
        ("1h 30m", 5400),
        ("250ms", 0.25),
        ("2 Days", 172800),
        (timedelta(minutes=2), 120),
        (math.inf, None),
        (10**400, None),
    ],
    ids=lambda value: str(value)[:20],
)
def test_durations(value, seconds):
    assert parse_duration(value, "it") == seconds


@pytest.mark.parametrize("value", [-1, "-1m", "", "m", "1,5s", "1.2.3s", "1m30", True, math.nan])
def test_bad_durations(value):
    with pytest.raises(ar.ConfigError):
        parse_duration(value, "it")


def test_a_duration_is_the_sum_of_its_terms(rng):
    for _ in range(50):
        units = rng.sample([("ms", 0.001), ("s", 1), ("min", 60), ("H", 3600)], rng.randint(1, 4))
        terms = [(rng.randrange(1000) / 4, *unit) for unit in units]
        text = rng.choice(["", " "]).join(f"{count}{name}" for count, name, _ in terms)
        assert parse_duration(text, "it") == pytest.approx(sum(n * size for n, _, size in terms))
