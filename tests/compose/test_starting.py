"""Bringing a project up."""

import asyncio
import json
from pathlib import Path

import pytest

import anyruntime as ar
from anyruntime._compose import images, plan, startup

from ..support.specs import BUSYBOX, DEBIAN
from ..support.waiting import allowing_for_load

pytestmark = [pytest.mark.docker, pytest.mark.compose]


async def output(rt, script):
    return (await rt.shell(script, check=True)).stdout.split()


async def test_one_shots_health_checks_and_entrypoints(project):
    text = """
    services:
      setup: {command: "sh -c 'echo seeded > /shared/seed'", volumes: ["shared:/shared"]}
      aside: {command: "true"}
      db:
        entrypoint: [sh, -c, "sleep 4; : > /ready; exec sleep 600"]
        healthcheck: {test: "test -e /ready", interval: 1.5s, retries: 1, start_period: 10m}
      main:
        volumes: [{type: volume, source: shared, target: /shared, read_only: true}]
        depends_on: {setup: {condition: service_completed_successfully}}
        pids_limit: 50
        cpus: 0.5
    volumes: {shared: }
    """
    async with project(text) as rt:
        assert await output(rt, "cat /shared/seed; tr '\\0' ' ' < /proc/1/cmdline") == [
            *("seeded", "sleep", "600")
        ]
        assert await output(rt, "cd /sys/fs/cgroup; cat pids.max || cat pids/pids.max") == ["50"]
        assert await rt.service("db").read_bytes("/ready") == b""
        assert sorted(rt.services) == ["aside", "db", "main", "setup"]
        with pytest.raises(ar.SandboxGone, match="exited with code 0"):
            await rt.service("setup").run(["true"])


async def test_a_long_start_period_outlasts_the_start_timeout(project):
    check = "{test: 'test -e /ready', interval: 1.5s, timeout: 1s, retries: 1, start_period: 9m}"
    seconds = round(allowing_for_load(7))
    command = f"sh -c 'sleep {seconds + 2}; : > /ready; sleep 600'"
    text = f"""services: {{main: {{command: "{command}", healthcheck: {check}}}}}"""
    async with project(text, start_timeout=seconds) as rt:
        assert await rt.read_bytes("/ready") == b""


FAILING = """command: [sh, -c, 'echo reason-$$((6 * 7)); printf "\\\\033[2J" >&2; exit 1']"""
UNHEALTHY = "healthcheck: {test: 'echo no-answer; exit 1', interval: 0.2s, retries: 2}"
AWAITS = "depends_on: {bad: {condition: service_completed_successfully}}"


@pytest.mark.parametrize(
    ("services", "message"),
    [
        (f"main: , bad: {{{FAILING}}}", "bad exited with code 1.*reason-42"),
        (f"main: {{{AWAITS}}}, bad: {{{FAILING}}}", "bad exited with code 1.*reason-42"),
        (f"main: , bad: {{{UNHEALTHY}}}", r"bad is unhealthy \(no-answer\)"),
        ("main: , bad: {command: no-such-program}", "bad .*no-such-program"),
        ("main: , bad: {image: 'anyruntime-test:missing'}", "bad: .*not on this engine"),
        ("main: {command: 'true'}", "main exited with code 0, and the main service must keep"),
    ],
    ids=["exits", "awaited", "unhealthy", "no_program", "no_image", "main_exits"],
)
async def test_a_failed_start_names_the_service_and_quotes_its_log(project, services, message):
    with pytest.raises(ar.StartFailed, match=f"(?s)Service {message}") as caught:
        await project(f"services: {{{services}}}").start()
    assert "\x1b" not in str(caught.value)


async def test_a_service_that_never_finishes_is_named(project):
    seconds = round(allowing_for_load(7))
    with pytest.raises(ar.StartFailed, match=f"not ready in {seconds} s"):
        await project(f"services: {{main: {{{AWAITS}}}, bad: }}", start_timeout=seconds).start()


async def test_copies_with_fixed_names_and_ports_are_kept_apart(project, caplog):
    text = """
    name: fixed
    services:
      main: {ports: ["127.0.0.1:18080:80"], volumes: ["data:/data"]}
      db: {container_name: fixed-db}
    volumes: {data: {name: fixed-data}}
    networks: {default: {name: fixed-network}}
    """
    copies = [project(text) for _ in range(3)]
    try:
        await asyncio.gather(*(rt.start() for rt in copies))
        for rt in copies:
            await rt.write_text(f"/data/{rt.name}", "")
        for rt in copies:
            assert await output(rt, "ls /data") == [rt.name]
            address = (await output(rt, "getent hosts fixed-db"))[0]
            assert address in await output(rt.service("db"), "hostname -I")
    finally:
        await asyncio.gather(*(rt.stop() for rt in copies))
    assert "services.main.ports is not published" in caplog.text


@pytest.mark.alone
async def test_more_networks_than_the_engines_pools_hold(project, engine):
    names = [f"n{number}" for number in range(34)]
    networks = ", ".join(f"{name}: " for name in names)
    async with project(
        f"services: {{main: {{networks: {names}}}}}\nnetworks: {{{networks}}}", network="none"
    ) as rt:
        assert len(engine.api.networks(filters={"label": f"anyruntime.project={rt.name}"})) == 34


async def test_a_subnet_that_another_harness_takes_first_is_chosen_again(
    project, monkeypatch, engine
):
    async with project("services: {main: }") as first:
        network = engine.api.inspect_network(f"{first.name}_default")
        clashes, free_subnets = [[network["IPAM"]["Config"][0]["Subnet"]]], plan.free_subnets
        monkeypatch.setattr(
            plan,
            "free_subnets",
            lambda *args: iter(clashes.pop()) if clashes else free_subnets(*args),
        )
        async with project("services: {main: }") as second:
            assert (await second.alive(), clashes) == (True, [])


async def test_text_stays_text_and_the_harnesss_variables_stay_out(project):
    text = """
    services:
      main: {environment: {GIVEN: $GIVEN, ESCAPED: $$HOME, DOCKER_HOST: }, secrets: [token]}
    secrets: {token: {environment: GIVEN}}
    """
    value = "$HOME ${X} $$ 'é😀'\n"
    async with project(text, variables={"GIVEN": value}, labels={"a": "$b"}) as rt:
        result = await rt.shell('printf %s "$GIVEN" "$ESCAPED" "$DOCKER_HOST"')
        assert result.stdout == f"{value}$HOME"
        assert await rt.read_text("/run/secrets/token") == value


async def test_options_apply_to_the_main_service(project, engine, tmp_path):
    (tmp_path / "given").write_text("mounted")
    text = "services: {main: {deploy: {resources: {limits: {memory: 1G}}}}, side: }"
    options = {
        "user": "nobody",
        "workdir": "/w",
        "env": {"A": "a"},
        "mounts": f"{tmp_path}/given:/m",
    }
    async with project(text, memory_gb=0.25, cpus=1, **options) as rt:
        script = "id -un; pwd; echo ${A-unset}; cat /m || echo none"
        for main in (rt, rt.service("main")):
            assert await output(main, script) == ["nobody", "/w", "a", "mounted"]
        assert await output(rt.service("side"), script) == ["root", "/app", "unset", "none"]
        assert engine.api.inspect_container(rt.id)["HostConfig"]["Memory"] == 2**28


async def test_trust_allows_what_was_refused(project, tmp_path):
    (tmp_path / "outside").write_text("host")
    text = "services: {main: {volumes: ['../outside:/outside:ro']}}"
    with pytest.raises(ar.Unsupported, match="outside the project"):
        await project(text).start()
    async with project(text, trust=True) as rt:
        assert await rt.read_text("/outside") == "host"


@pytest.fixture(params=["classic", "buildx"])
def builder(request, monkeypatch):
    if request.param == "classic":
        monkeypatch.setattr(images, "docker_plugins", lambda name: [])
    elif not any(images.docker_plugins("buildx")):
        pytest.skip("there is no buildx plugin")
    return request.param


@pytest.fixture
def base(mark):
    """The start of a Dockerfile."""
    return f"FROM {BUSYBOX} AS first\nLABEL {mark}\n"


async def test_builds_take_no_tag_from_another_task(project, folder, engine, builder, base):
    (folder / "f").write_text("copied")
    stages = f"{base}ARG WORD\nENV WORD=$WORD\nCOPY f /f\nFROM first\nENV WORD=late"
    (folder / "Dockerfile").write_text(stages)
    text = f"""
    services:
      main: {{image: "{DEBIAN}", build: {{context: ., target: first, args: {{WORD: given}}}}}}
      twin: {{image: "{DEBIAN}"}}
      inline: {{build: {{dockerfile_inline: {json.dumps(f"{base}ENV WORD=inline")}}}}}
    """
    debian = engine.images.get(DEBIAN).id
    async with project(text) as rt:
        for service in (rt, rt.service("twin")):
            assert await output(service, "echo $WORD; cat /f") == ["given", "copied"]
        assert await output(rt.service("inline"), "echo $WORD") == ["inline"]
    assert engine.images.get(DEBIAN).id == debian


async def test_other_build_keys_need_buildx(project, folder, builder, base):
    (folder / "f").write_text("secret")
    (folder / "Dockerfile").write_text(f"{base}RUN --mount=type=secret,id=f cp /run/secrets/f /f\n")
    rt = project("{services: {main: {build: {context: ., secrets: [f]}}}, secrets: {f: {file: f}}}")
    if builder == "classic":
        with pytest.raises(ar.Unsupported, match="buildx plugin for secrets"):
            await rt.start()
    else:
        async with rt:
            assert await rt.read_text("/f") == "secret"


async def test_a_failed_build_names_the_service(project, folder, builder):
    (folder / "Dockerfile").write_text(f"FROM {BUSYBOX}\nRUN echo reason-$((6 * 7)); exit 3\n")
    with pytest.raises(ar.StartFailed, match=r"(?s)Service main: .*reason-42"):
        await project("services: {main: {build: {context: .}}}").start()


async def test_a_sidecar_with_no_python_to_borrow_fails_only_when_used(project):
    text = f"services: {{main: , side: {{image: '{BUSYBOX}'}}}}"
    async with project(text, guest_image="anyruntime-test:missing") as rt:
        assert (await rt.run(["true"])).ok
        with pytest.raises(ar.StartFailed, match=r"Service side: .*guest_image"):
            await rt.service("side").run(["true"])


async def test_the_ready_made_profile():
    profile = Path(__file__).parents[2] / "runtimes" / "compose.toml"
    compose = ar.create(profile).config.compose.model_copy(update={"variables": {"IMAGE": DEBIAN}})
    async with ar.create(profile, compose=compose, pull="never") as rt:
        assert (await rt.run(["curl", "-sf", "web"])).ok


async def test_values_survive_the_trip_through_compose(project):
    texts = ["yes", "null", "", "1e3", "1e+3", "010", "1.50", "2026-01-01", "1:30", "=", "<<", "~"]
    texts += ["a\x85b", "\u2028", " x ", "a\n b\n", "true", "-0", "0x1f", "1_000", "#"]
    environment = {f"V{number}": f"${{V{number}}}" for number in range(len(texts))}
    main = {"environment": environment, "ulimits": {"core": 0}, "mem_limit": "1g", "cpus": 1}
    main["depends_on"] = {"off": {"condition": "service_started", "required": False}}
    text = json.dumps({"services": {"main": main, "off": {"profiles": ["debug"]}}})
    async with project(text, variables=dict(zip(environment, texts, strict=True))) as rt:
        printed = await rt.run(["printenv", "-0", *environment])
        assert printed.stdout.split("\0")[:-1] == texts
        assert await output(rt, "ulimit -Hc") == ["0"]


async def test_a_service_that_keeps_restarting_fails_the_start(project, monkeypatch):
    monkeypatch.setattr(startup, "_TOO_MANY_RESTARTS", 3)
    bad = "{command: sh -c 'echo bad-config; sleep 0.3; exit 1', restart: always}"
    with pytest.raises(ar.StartFailed, match=r"(?s)Service bad keeps restarting.*bad-config"):
        await project(f"services: {{main: , bad: {bad}}}").start()


async def test_a_file_cannot_mount_the_lent_python(project):
    main = f"{{image: '{BUSYBOX}', volumes: ['anyruntime-python:/x']}}"
    async with project(f"services: {{main: {main}}}\nvolumes: {{anyruntime-python: }}") as rt:
        assert await output(rt, "ls /x; ls /.anyruntime/loader") == ["/.anyruntime/loader"]


async def test_x_local_prevents_a_pull(project, proxy):
    text = "services: {main: {image: 'anyruntime-test:missing', x-local: true}}"
    with pytest.raises(ar.StartFailed, match="not on this engine"):
        await project(text, pull="missing", docker_host=proxy.host).start()


async def test_a_slow_start_of_a_service_is_no_silent_engine(project, proxy):
    """An engine describes a container that it is starting only once that start is over."""
    patience, inspect = allowing_for_load(2), "GET /containers/anyruntime-.*-main/json"

    async def answer_after_the_start(request):
        if len(proxy.seen(inspect)) == 2:  # The first comes before anything is started.
            await asyncio.sleep(patience + 1)
        await request.forward()

    proxy.on(inspect, answer_after_the_start)
    options = {"docker_host": proxy.host, "response_timeout": patience}
    async with project("services: {main: }", **options) as rt:
        assert await output(rt, "echo up") == ["up"]
    assert len(proxy.seen(inspect)) > 2
