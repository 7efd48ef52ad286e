"""Images from a Dockerfile."""

import asyncio
import itertools
import os
import random
import shutil
import subprocess

import pytest

import anyruntime as ar
from anyruntime._engine import build as builds
from anyruntime._images.build_context import BuildContext, read_dockerfile

from ..support import leaks
from ..support.specs import BARE_DOCKER, BUSYBOX
from ..support.waiting import until

pytestmark = pytest.mark.docker

BUILD = "POST /build"


def unique(dockerfile):
    """Tests that run side by side must share neither a tag nor an image, as each removes its own.

    A comment would not do: the same steps give the same image under another tag.
    """
    return f"{dockerfile}LABEL test={os.urandom(8).hex()}"


@pytest.fixture
def build(proxy, engine, tmp_path):
    async def build(dockerfile=None, script="find /ctx -type f | sort", **options):
        if dockerfile:
            (tmp_path / "Dockerfile").write_bytes(unique(dockerfile).encode())
        options = {"image": None, "dockerfile": tmp_path, "docker_host": proxy.host, **options}
        async with ar.create(BARE_DOCKER, **options) as rt:
            return (await rt.shell(script)).stdout.split()

    yield build
    for tag in {request.query["t"] for request in proxy.seen(BUILD)}:
        if engine.images.list(tag):
            engine.api.remove_image(tag, noprune=True)


@pytest.fixture(params=["buildkit", "classic"])
def either_builder(request, monkeypatch):
    monkeypatch.setenv("DOCKER_BUILDKIT", str(int(request.param == "buildkit")))


@pytest.fixture
def has_heredocs(engine):
    if int(engine.version()["Version"].partition(".")[0]) < 23:
        pytest.skip("heredocs need Engine 23")


async def test_builds_are_cached_by_what_they_see(either_builder, build, proxy, tmp_path):
    (tmp_path / ".dockerignore").write_text("\ufeff*.log \r\n!keep.log\r\nDockerfile\r\n.d*\r\n")
    for name in ("code", "debug.log", "keep.log"):
        (tmp_path / name).write_text("one")
    (tmp_path / "Dockerfile").write_text(unique(f"FROM {BUSYBOX}\nCOPY . /ctx\n"))
    assert await asyncio.gather(build(), build(), build()) == [["/ctx/code", "/ctx/keep.log"]] * 3
    (tmp_path / "debug.log").write_text("ignored")
    os.utime(tmp_path / "code", (0, 0))
    await build()
    assert len(proxy.seen(BUILD)) == 1
    (tmp_path / "code").write_text("two")
    os.utime(tmp_path / "code", (0, 0))
    assert await build(script="cat /ctx/code") == ["two"]
    assert len(proxy.seen(BUILD)) == 2


async def test_build_args_reach_the_build_and_its_cache(build):
    dockerfile = f"\ufeffFROM {BUSYBOX}\r\nARG WORD\r\nENV WORD=$WORD\r\n"
    for word in ("one", "two"):
        assert await build(dockerfile, "echo $WORD", build_args={"WORD": word}) == [word]


async def test_a_dockerfile_may_be_outside_its_context(either_builder, build, tmp_path):
    (tmp_path / "context").mkdir()
    (tmp_path / "context" / "f").write_text("")
    files = await build(f"FROM {BUSYBOX}\nCOPY . /ctx\n", build_context=tmp_path / "context")
    assert files == ["/ctx/f"]


@pytest.mark.alone
async def test_a_failed_build_quotes_its_log_and_leaves_no_container(either_builder, build, engine):
    before = {container["Id"] for container in engine.api.containers(all=True)}
    with pytest.raises(ar.StartFailed, match=r"(?s)code: 3.*reason-42"):
        await build(f"FROM {BUSYBOX}\nRUN echo reason-$((6 * 7)); exit 3\n")
    assert {container["Id"] for container in engine.api.containers(all=True)} <= before


async def test_a_missing_dockerfile_or_base_is_named(build):
    with pytest.raises(ar.ConfigError, match="no Dockerfile at"):
        await build()
    with pytest.raises(ar.StartFailed, match="anyruntime-test:missing is not on this engine"):
        await build("FROM anyruntime-test:missing\n")


@pytest.mark.parametrize("newline", ["\n", "\r\n"], ids=["lf", "crlf"])
async def test_heredocs_run_and_their_lines_are_text(has_heredocs, build, newline):
    dockerfile = f"""FROM {BUSYBOX}
RUN <<END
echo ran > /first
END
COPY --chmod=750 <<-"SQL" /query
\tSELECT $x
\tFROM users
\tSQL
RUN --mount=type=cache,target=/cache --mount=type=secret,id=optional cat <<A >/a <<B
one
A
two
B
""".replace("\n", newline)
    script = "cat /first /query /a; stat -c %a /query; ls /cache; cat /first /query /a | wc -c"
    assert " ".join(await build(dockerfile, script)) == "ran SELECT $x FROM users two 750 29"


SKIPPED_STEP = f"FROM {BUSYBOX}\nRUN <<ENV\n# The classic builder took this for a comment.\nENV\n"


@pytest.mark.parametrize(
    ("dockerfile", "feature"),
    [
        (SKIPPED_STEP, "a heredoc"),
        (f"FROM {BUSYBOX}\nRUN --mount=type=cache,target=/c true\n", "RUN --mount"),
        (f"FROM {BUSYBOX}\ncopy --chmod=755 . /ctx\n", "COPY --chmod"),
        (f"FROM --platform=$BUILDPLATFORM {BUSYBOX}\n", "BUILDPLATFORM in FROM"),
    ],
)
async def test_without_buildkit_its_syntax_is_refused(
    build, proxy, monkeypatch, dockerfile, feature
):
    monkeypatch.setenv("DOCKER_BUILDKIT", "0")
    with pytest.raises(ar.StartFailed, match=f"needs BuildKit for {feature}"):
        await build(dockerfile)
    assert not proxy.seen(BUILD)


@pytest.mark.parametrize(
    ("greeting", "words"),
    [
        ("Api-Version: 1.41\r\n", "BuildKit is too old"),
        ("Api-Version: {own}\r\nBuilder-Version: 1\r\n", "BuildKit is turned off"),
    ],
)
async def test_an_engine_that_would_skip_a_heredoc_is_not_asked(
    build, proxy, engine, greeting, words
):
    async def greet(request):
        request.reply(200, "OK", greeting.format(own=engine.api.api_version))

    if "1.41" in greeting and float(engine.version()["MinAPIVersion"]) > 1.41:
        pytest.skip("this engine no longer speaks the API of 20.10")
    proxy.on("GET /_ping", greet)
    with pytest.raises(ar.StartFailed, match=words):
        await build(SKIPPED_STEP)
    assert not proxy.seen(BUILD)


async def test_platform_arguments_have_their_values(either_builder, build, engine):
    dockerfile = f"FROM {BUSYBOX}\nARG TARGETARCH\nARG BUILDOS\nENV IS=$BUILDOS/$TARGETARCH\n"
    assert await build(dockerfile, "echo $IS") == [f"linux/{engine.version()['Arch']}"]


async def test_a_target_builds_only_the_stages_that_it_needs(build, proxy, tmp_path):
    stages = f"""FROM {BUSYBOX} AS Tools
RUN echo tool > /tool
FROM anyruntime-test:missing AS unused
FROM {BUSYBOX} AS task
RUN --mount=from=tools,target=/from cp /from/tool /made
FROM task
RUN echo solution >> /made
"""
    assert await build(stages, "cat /made") == ["tool", "solution"]
    for _ in range(2):
        assert await build(script="cat /made", build_target="task") == ["tool"]
    assert len(proxy.seen(BUILD)) == 2
    with pytest.raises(ar.StartFailed, match="typo"):
        await build(build_target="typo")


async def test_a_failure_quotes_its_own_step_and_not_one_beside_it(build):
    dockerfile = f"""FROM {BUSYBOX} AS noisy
RUN while :; do echo noise-$((1 + 1)); usleep 10000; done
FROM {BUSYBOX}
RUN printf 'reason-%d \\033[2J\\n' 42; sleep 1; exit 3
COPY --from=noisy /bin /x
"""
    with pytest.raises(ar.StartFailed, match=r"log ends:\nreason-42 \\x1b\[2J$"):
        await build(dockerfile)


async def test_a_build_that_is_late_is_ended(build):
    def is_running():
        listed = subprocess.run(["ps", "-Ao", "args"], capture_output=True, text=True).stdout
        return f"sleep {seconds}" in listed

    if shutil.which("sw_vers"):
        pytest.skip("the engine's processes are in a virtual machine")
    seconds = 10**6 + os.getpid()
    building = asyncio.create_task(build(f"FROM {BUSYBOX}\nRUN sleep {seconds}\n"))
    await until(is_running, 120)
    building.cancel()
    await asyncio.wait([building])
    await until(lambda: not is_running())
    with pytest.raises(ar.StartFailed, match="build_timeout"):
        await build(build_timeout=0.5)
    await until(lambda: not is_running())


async def test_the_context_arrives_as_docker_build_sends_it(main_engine, build, tmp_path):
    for name in ("a/b", "a-b", "a.b/c", "ignored/x", "ignored/deep/kept", "\u00e9 $x"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(os.urandom(700_000 * (name == "a-b")) + name.encode())
    for number in range(600):
        (tmp_path / "a" / str(number)).write_text(str(number))
    (tmp_path / "empty").mkdir(0o1711)
    (tmp_path / "a-b").chmod(0o6750)
    (tmp_path / "hard").hardlink_to(tmp_path / "a-b")
    (tmp_path / "soft").symlink_to("/etc/passwd")
    os.chown(tmp_path / "a/b", 1234, 1234)
    (tmp_path / ".dockerignore").write_text("Dockerfile\nignored\n!ignored/deep/kept\n")
    listing = (
        "find /ctx/* /ctx/.[a-z]* -exec stat -c '%N %a %F %u:%g' {} + -type f -exec md5sum {} +"
    )
    ours = await build(f"FROM {BUSYBOX}\nCOPY . /ctx\n", script := f"{listing} | sort")
    image = main_engine.docker("build", "--quiet", "--no-cache", tmp_path).strip()
    assert (
        ours
        == main_engine.docker("run", "--rm", "--network=none", image, "sh", "-c", script).split()
    )
    assert "/ctx/ignored/deep/kept" in ours
    main_engine.docker("rmi", image)


@pytest.mark.parametrize("seed", range(2))
def test_random_ignore_rules_leave_what_they_leave_for_docker_build(main_engine, tmp_path, seed):
    rng, context = random.Random(seed), tmp_path / "context"
    for depth in range(3):
        for folders in itertools.product(("a", "ab"), repeat=depth):
            context.joinpath(*folders).mkdir()
            for name in ("b", "a.b", "!b"):
                context.joinpath(*folders, name).touch()
    (context / "Dockerfile").write_text("FROM scratch\nCOPY . /\n")
    names = ["a", "a", "ab", "b", "*", "**", "a*", "?b", "*.b", "**.b", "**b*", "a**", "[!a]b"]
    for number in range(5):
        rules = "\n".join(
            rng.choice(["", "!"]) + "/".join(rng.choices(names, k=rng.randint(1, 3)))
            for _ in range(rng.randint(2, 6))
        )
        (context / ".dockerignore").write_text(rules)
        main_engine.docker("build", "--quiet", "--output", built := tmp_path / str(number), context)
        theirs = {str(path.relative_to(built)) for path in built.rglob("*")}
        ours = BuildContext.scan(context, read_dockerfile(context), None)._with_folders()
        assert set(ours) == theirs, rules


async def test_private_images_are_pulled_with_the_login_and_hashed(
    main_engine, private, settings, tmp_path, engine
):
    async def build(**options):
        options = {"image": None, "dockerfile": tmp_path, "pull": "missing", **options}
        async with ar.create(BARE_DOCKER, build_args={"BASE": base}, **options) as rt:
            tags.add(rt._image_in_use())
            return (await rt.shell("cat /name /other")).stdout.split()

    tags, base, other, newer = set(), private.push(), private.push(), private.push()
    (tmp_path / "Dockerfile").write_text(
        f"ARG BASE=none\nARG FULL=${{BASE}}:${{TAG:-latest}}\nFROM $FULL\n"
        f"COPY --from={other} /name /other\n"
    )
    with pytest.raises(ar.AuthError):
        await build()
    settings.log_in(main_engine)
    with pytest.raises(ar.StartFailed, match="pulling is off"):
        await build(pull="never")
    assert await build() == [base, other]
    async with ar.create(BARE_DOCKER, image=newer, pull="missing"):
        engine.api.tag(newer, base)
    assert await build(pull="never") == [newer, other]
    await leaks.removals()
    for tag in tags:
        engine.api.remove_image(tag)


async def test_buildkit_gets_the_login_for_an_image_that_it_finds_itself(
    main_engine, private, settings, tmp_path, engine
):
    other = private.push()
    base = private.push(f"ONBUILD COPY --from={other} /name /other")
    (tmp_path / "Dockerfile").write_text(f"FROM {base}\n")
    settings.log_in(main_engine)
    async with ar.create(BARE_DOCKER, image=None, dockerfile=tmp_path, pull="missing") as rt:
        assert await rt.read_text("/other") == f"{other}\n"
    await leaks.removals()
    engine.api.remove_image(rt._image_in_use())


async def test_only_the_usual_frontend_can_be_done_without(has_heredocs, build, caplog):
    body = f"\n# escape=`\nFROM {BUSYBOX}\nRUN `\n <<END\necho ran > /f\nEND\n"
    assert await build(f"# syntax=docker/dockerfile:1.4{body}", "cat /f") == ["ran"]
    assert "built with the engine's own frontend" in caplog.text
    with pytest.raises(ar.StartFailed, match="anyruntime-test:frontend is not on this engine"):
        await build(f"#syntax = anyruntime-test:frontend{body}")


async def test_the_proxies_of_dockers_settings_reach_a_build(
    either_builder, build, settings, proxy
):
    own = {"httpsProxy": "http://own.invalid", "noProxy": "near.invalid"}
    settings.update(proxies={"default": {"httpProxy": "http://other.invalid"}, proxy.host: own})
    mark = os.urandom(4).hex()  # BuildKit's cache, like ours, takes no notice of proxies.
    dockerfile = f"FROM {BUSYBOX}\nRUN echo $HTTPS_PROXY $no_proxy $http_proxy >/seen # {mark}\n"
    seen = await build(
        dockerfile, "cat /seen; env | grep -i proxy", build_args={"no_proxy": "mine"}
    )
    assert seen == ["http://own.invalid", "mine"]


async def test_an_engine_behind_a_gateway_that_bars_sessions(build, proxy):
    proxy.fail("POST /session", 403)
    with pytest.raises(ar.StartFailed, match="DOCKER_BUILDKIT=0"):
        await build(f"FROM {BUSYBOX}\n")


async def test_a_file_that_no_step_reads_is_no_input(either_builder, build, proxy, tmp_path):
    (tmp_path / "src").mkdir()
    (tmp_path / "src/code").write_text("one")
    assert await build(f"FROM {BUSYBOX}\nCOPY src /ctx\n") == ["/ctx/code"]
    (tmp_path / "run.log").write_text("new")
    await build()
    assert len(proxy.seen(BUILD)) == 1
    (tmp_path / "src/more").write_text("new")
    assert await build() == ["/ctx/code", "/ctx/more"]


async def test_a_file_that_changes_during_a_build_spoils_no_tag(build, tmp_path, monkeypatch):
    def change_first(*args):
        (tmp_path / "log").write_text("changed")
        monkeypatch.setattr(BuildContext, "archive", archive)
        archive(*args)

    archive = BuildContext.archive
    monkeypatch.setattr(BuildContext, "archive", change_first)
    (tmp_path / "log").write_text("first")
    assert await build(f"FROM {BUSYBOX}\nCOPY log /\n", "cat /log") == ["changed"]
    (tmp_path / "log").write_text("first")
    assert await build(script="cat /log") == ["first"]


async def test_a_remote_file_is_checked_once_in_each_process(main_engine, build, proxy):
    async def serve(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: 3\r\nConnection: close\r\n\r\n" + content)
        writer.close()

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        url, content = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/f", b"one"
        assert await build(f"FROM {BUSYBOX}\nADD {url} /f\n", "cat /f") == ["one"]
        content = b"two"
        assert await build(script="cat /f") == ["one"]
        builds._refreshed.clear()
        assert await build(script="cat /f") == ["two"]


async def test_the_values_of_build_args_stay_out_of_the_log(either_builder, build, caplog):
    caplog.set_level("INFO", "anyruntime.progress")
    await build(f"FROM {BUSYBOX}\nARG TOKEN\nRUN test $TOKEN\n", build_args={"TOKEN": "s3cret"})
    assert "RUN" in caplog.text
    assert "s3cret" not in caplog.text
