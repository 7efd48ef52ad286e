"""How a project is read, and what is refused before anything starts."""

import pickle

import pytest

import anyruntime as ar
from anyruntime._compose import program
from anyruntime._compose.model import choose_main, read_model

pytestmark = pytest.mark.compose


@pytest.fixture
def read():
    async def read(*files, **options):
        compose = ar.Compose(files, **options)
        return (await read_model(await program.find_compose(), compose, "test", 60)).table

    return read


REACHING = {
    "privileged: true": "privileged",
    "cap_add: [SYS_ADMIN]": "cap_add",
    "devices: [/dev/null:/dev/x]": "devices",
    "device_cgroup_rules: ['b *:* rwm']": "device_cgroup_rules",
    "gpus: all": "gpus",
    "deploy: {resources: {reservations: {devices: [{capabilities: [gpu]}]}}}": "deploy.resources",
    "network_mode: host": "network_mode: host",
    "network_mode: 'container:other'": "network_mode: container:other",
    "network_mode: private": "network_mode: private",
    "build: {context: ., extra_hosts: ['h:host-gateway']}": "build.extra_hosts",
    "pid: host": "pid: host",
    "ipc: host": "ipc: host",
    "uts: host": "uts: host",
    "cgroup: host": "cgroup: host",
    "userns_mode: host": "userns_mode: host",
    "security_opt: ['seccomp=unconfined']": "security_opt: seccomp=unconfined",
    "use_api_socket: true": "use_api_socket",
    "volumes_from: ['container:other']": "volumes_from",
    "extra_hosts: ['h:host-gateway']": "extra_hosts",
    "logging: {driver: syslog}": "logging.driver",
    "post_start: [{command: id, privileged: true}]": "post_start.privileged",
    "sysctls: {net.ipv6.conf.all.disable_ipv6: 0}": "sysctls",
    "volumes: ['/var/run/docker.sock:/s']": "volumes: /var/run/docker.sock",
    "volumes: ['..:/up:ro']": "volumes: .* outside the project",
    "volumes: ['../project-2:/twin']": "volumes: .*project-2",
    "volumes: [{type: bind, source: ./link, target: /l}]": "volumes: .*link",
    "volumes: ['.:/all', './data:/data']": "volumes: .*below a bind",
    "env_file: ../secret.env": r"env_file: \.\./secret\.env",
    "env_file: [{path: link/secret.env}]": "env_file: link/secret.env",
    "env_file: '${UNSET:-../secret.env}'": "env_file: .*depends on more",
    "label_file: [../secret.env]": "label_file",
    "extends: {file: ../other.yaml, service: base}": "extends",
    "build: ..": "build.context",
    "build: 'https://git.invalid/a.git'": "build.context",
    "build: {context: ., dockerfile: ../secret.env}": "build.dockerfile",
    "build: {context: ., additional_contexts: {x: /etc}}": "build.additional_contexts",
    "build: {context: ., network: host}": "build.network",
    "build: {context: ., ssh: [default]}": "build.ssh",
}
REACHING_AT_THE_TOP = {
    "volumes: {vol: {external: true}}": "volumes.vol.external",
    "volumes: {vol: {driver_opts: {type: none, o: bind, device: /}}}": "volumes.vol.driver_opts",
    "networks: {default: {external: true, name: bridge}}": "networks.default.external",
    "networks: {default: {driver: macvlan}}": "networks.default.driver",
    "networks: {default: {ipam: {config: [{subnet: 8.8.8.0/24}]}}}": "networks.default.ipam",
    "secrets: {s: {file: ../secret.env}}": "secrets.s.file",
    "include: [../other.yaml]": "include",
    "include: ['oci://registry.invalid/a']": "include",
    "include: [{path: inner.yaml, env_file: ../secret.env}]": "include.env_file",
    "include: [sub/includes.yaml]": "env_file or project_directory of an include",
    "include: [nested.yaml]": "services.nested.env_file",
}


@pytest.fixture
def surroundings(folder, write):
    (folder.parent / "secret.env").write_text("KEY=s3cret\n")
    (folder / "link").symlink_to(folder.parent)
    write("services: {base: }", "../other.yaml")
    write("services: {inner: }", "inner.yaml")
    (folder / "sub").mkdir()
    write("include: [{path: ../inner.yaml, env_file: a.env}]", "sub/includes.yaml")
    write("services: {nested: {env_file: ../secret.env}}", "nested.yaml")


@pytest.mark.parametrize("line", REACHING)
async def test_a_service_that_reaches_the_host_is_refused_by_name(read, write, surroundings, line):
    file = write(f"services: {{main: {{{line}}}}}")
    with pytest.raises(ar.Unsupported, match=rf"(?s)services\.main\.{REACHING[line]}.*trust=True"):
        await read(file)
    assert "main" in (await read(file, trust=True))["services"]


@pytest.mark.parametrize(
    ("line", "allowed_by"),
    [
        ("privileged: true", ("trust",)),
        ("security_opt: [outside the project]", ("trust",)),
        ("volumes: ['..:/up:ro']", ("trust", "readable")),
        ("env_file: ../secret.env", ("trust", "readable")),
        ("build: ..", ("trust", "readable")),
    ],
)
async def test_a_refusal_says_what_could_lift_it(read, write, surroundings, line, allowed_by):
    with pytest.raises(ar.Unsupported) as caught:
        await read(write(f"services: {{main: {{{line}}}}}"))
    error = pickle.loads(pickle.dumps(caught.value))
    problem, _, advice = str(error).rpartition("\n")
    assert (error.allowed_by, error.problem) == (allowed_by, problem)
    assert ("readable" in advice) == ("readable" in allowed_by)


@pytest.mark.parametrize("line", REACHING_AT_THE_TOP)
async def test_so_is_any_other_part(read, write, surroundings, line):
    uses = "volumes: ['vol:/v']" * ("{vol:" in line) + "secrets: [s]" * ("{s:" in line)
    with pytest.raises(ar.Unsupported, match=REACHING_AT_THE_TOP[line]):
        await read(write(f"services: {{main: {{{uses}}}}}\n{line}"))


@pytest.mark.parametrize(
    "text",
    [
        "x-a: &a {env_file: ../secret.env}\nservices: {main: {image: i, <<: [*a]}}",
        "services: {main: {image: i, env_file: !override [../secret.env]}}",
        "services: {main: {image: i, env_file: !!binary Li4vc2VjcmV0LmVudg==}}",
        "services: {main: {image: i}}\n---\nservices: {main: {env_file: ../secret.env}}",
        "services: {main: {extends: {file: nested.yaml, service: nested}}}",
    ],
)
async def test_yaml_hides_no_reference(read, folder, surroundings, text):
    (folder / "compose.yaml").write_text(text)
    with pytest.raises(ar.Unsupported, match="env_file"):
        await read(folder)


async def test_a_linked_dot_env_is_refused(read, write, folder, surroundings):
    (folder / ".env").symlink_to("../secret.env")
    with pytest.raises(ar.Unsupported, match=r"\.env, a link"):
        await read(write("services: {main: }"))


async def test_files_inside_the_project_need_no_trust(read, write, folder, surroundings):
    (folder / "own.env").write_text("FROM_FILE=1\n")
    main = (
        "{env_file: '${HERE}/own.env', volumes: ['./data:/d', '.:/all:ro'], pid: 'service:inner'}"
    )
    file = write(f"include: [inner.yaml]\nservices: {{main: {main}}}")
    table = await read(file, variables={"HERE": str(folder)})
    assert table["services"]["main"]["environment"] == {"FROM_FILE": "1"}


async def test_only_variables_and_dot_env_are_interpolated(read, write, folder, monkeypatch):
    monkeypatch.setenv("SECRET", "s3cret")
    (folder / ".env").write_text("DOT=dot\nGIVEN=overridden\n")
    file = write("services: {main: {environment: ['ALL=$SECRET|$HOME|$PATH|$GIVEN|$DOT', SECRET]}}")
    environment = (await read(file, variables={"GIVEN": "$given"}))["services"]["main"][
        "environment"
    ]
    assert environment == {"ALL": "|||$given|dot", "SECRET": None}


async def test_later_files_are_laid_over_earlier_ones(read, write, folder):
    base = write("services: {main: {user: base, hostname: base}}")
    (overlay := folder / "overlay.yaml").write_text("services: {main: {user: overlay}}")
    main = (await read(base, overlay))["services"]["main"]
    assert (main["user"], main["hostname"]) == ("overlay", "base")


async def test_a_file_saved_on_windows_reads_the_same(read, write):
    file = write("services: {main: {environment: {A: é}}}")
    clean = await read(file)
    file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b" \t\r\n"))
    assert await read(file) == clean


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("services: {main: {image: i, memroy: 1}}", "memroy"),
        ("services: {main: {image: '${NEEDED:?say which}'}}", "say which"),
        ("services: {main: {image: i, scale: 2}}", "services.main: scale"),
        ("services: {main: {provider: {type: sh}}}", "services.main.provider"),
        ("services: [", "cannot be read as UTF-8 YAML"),
        ("services: {}", "no service|empty"),
        ("a: " + "[" * 200_000, "nest"),
        ("#" * 2_000_000, "at most 1 MiB"),
    ],
    ids=lambda value: value[:30],
)
async def test_what_cannot_be_honoured_is_named(read, folder, text, message):
    (folder / "compose.yaml").write_text(text)
    with pytest.raises(ar.ConfigError, match=message):
        await read(folder)


async def test_a_missing_file_is_named(read, folder):
    with pytest.raises(ar.ConfigError, match=f"no Compose file at {folder}"):
        await read(folder)


def test_the_main_service_is_chosen_in_order():
    services = {"db": {}, "client": {}, "default": {}, "main": {}, "marked": {"x-default": True}}
    assert choose_main(services, "db") == "db"
    for expected in ("marked", "main", "default", "client", "db"):
        assert choose_main(services, None) == expected
        del services[expected]
    with pytest.raises(ar.ConfigError, match="Any of a, b could be the main"):
        choose_main({"a": {}, "b": {}}, None)
    with pytest.raises(ar.ConfigError, match="Did you mean 'web'"):
        choose_main({"web": {}}, "wbe")


def test_an_option_that_belongs_in_the_file_is_refused():
    with pytest.raises(ar.ConfigError, match="image belongs in the Compose file"):
        ar.create("docker", compose="compose.yaml", image="i")


async def test_v1_is_passed_over_or_refused_with_the_fix(monkeypatch, tmp_path):
    real = await program.find_compose()
    (old := tmp_path / "docker-compose").write_text("#!/bin/sh\necho 1.29.2\n")
    old.chmod(0o755)
    monkeypatch.setattr(program, "_PLUGIN_FOLDERS", ())
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(ar.BackendUnavailable, match=r"v1 \(1\.29\.2\).* Install Compose v2"):
        await ar.create("docker", compose="compose.yaml").start()
    (plugin := tmp_path / "cli-plugins" / "docker-compose").parent.mkdir()
    plugin.symlink_to(real)
    assert await program.find_compose() == plugin


async def test_x_default_is_seen_through_compose(write):
    compose = ar.Compose(write("services: {default: , agent: {x-default: true}}"))
    assert (await read_model(await program.find_compose(), compose, "test", 60)).main == "agent"


async def test_an_unset_variable_is_logged(read, write, caplog):
    await read(write("services: {main: {user: '${HOME}${WHO}'}}"))
    assert "takes HOME, WHO as blank" in caplog.text
