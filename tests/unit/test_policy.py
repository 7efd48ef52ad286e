"""The egress rules and the address guard, as pure functions."""

from contextlib import suppress
from ipaddress import ip_address

import pytest

import anyruntime as ar
from anyruntime._core.policy import Policy, Rule, is_public, parse_host, split_port

PUBLIC = ip_address("93.184.216.34")
NOT_PUBLIC = """
    127.0.0.1 127.255.0.1 0.0.0.0 10.1.2.3 172.17.0.1 192.168.1.1 169.254.169.254 100.100.100.200
    224.0.0.1 255.255.255.255 198.18.0.1 :: ::1 fe80::1 fd00:ec2::254 fec0::1 ff02::1 ::127.0.0.1
    ::ffff:127.0.0.1 ::ffff:169.254.169.254 64:ff9b::a00:1 64:ff9b:1::1 2002:7f00:1::
"""


def passes(policy, target, address=PUBLIC):
    host, port = split_port(target)
    host = parse_host(host)
    address = address if isinstance(host, str) else host
    return not policy.refusal(host, port) and not policy.refusal(host, port, address)


@pytest.mark.parametrize(
    ("rule", "matching", "other"),
    [
        ("example.com", "example.com:1 EXAMPLE.com.:2", "a.example.com:1 example.com.evil:1"),
        (" Example.COM. ", "example.com:80", "myexample.com:80"),
        ("*.example.com", "a.example.com:1 a.b.example.com:1", "example.com:1 aexample.com:1"),
        ("example.com:443", "example.com:443", "example.com:80"),
        ("*:443", "a.test:443 8.8.8.8:443", "a.test:80"),
        ("bücher.test", "xn--bcher-kva.test:1", "bucher.test:1"),
        ("8.8.8.8", "8.8.8.8:53 [::ffff:8.8.8.8]:53 [64:ff9b::808:808]:53", "8.8.8.9:53"),
        ("8.8.0.0/16:53", "8.8.4.4:53", "8.8.4.4:54 8.9.0.0:53"),
        ("2606:4700::/32", "[2606:4700::1]:1", "[2606:4701::1]:1"),
        ("[2606:4700::1]:443", "[2606:4700::1]:443", "[2606:4700::1]:80"),
    ],
)
def test_rules(rule, matching, other):
    targets = [*matching.split(), *other.split()]
    assert [t for t in targets if passes(Policy(allow=[rule]), t)] == matching.split()
    assert [t for t in targets if passes(Policy(block=[rule]), t)] == other.split()


@pytest.mark.parametrize("address", [*map(ip_address, NOT_PUBLIC.split())], ids=str)
def test_an_address_that_is_not_public_needs_a_rule_of_its_own(address):
    assert not is_public(address)
    for policy in (Policy(), Policy(allow=["*", "0.0.0.0/0", "::/0", "name.test", "*.test"])):
        assert passes(policy, "name.test:80")
        assert policy.refusal("name.test", 80, address)
        assert policy.refusal(address, 80, address)


def test_a_rule_may_name_a_private_address():
    policy = Policy(allow=["wiki.corp", "10.0.0.0/8:443", "localhost:8000"])
    private, loopback = ip_address("10.1.2.3"), ip_address("127.0.0.1")
    assert passes(policy, "wiki.corp:443", private)
    assert passes(policy, "10.1.2.3:443")
    assert passes(policy, "localhost:8000", loopback)
    assert not passes(policy, "wiki.corp:22", private)
    assert not passes(policy, "other.corp:443", private)
    assert not passes(policy, "localhost:8001", loopback)
    assert not passes(policy, "localhost:8000", private)


def test_a_blocked_range_is_not_reached_by_name():
    assert not passes(Policy(block=["93.184.0.0/16"]), "name.test:80")


def test_an_empty_allowlist_allows_nothing():
    assert not passes(Policy(allow=[]), "name.test:80")


@pytest.mark.parametrize(
    "host", ["0x7f.1", "2130706433", "127.1", "0177.0.0.1", "fe80::1%lo", "a\n"]
)
def test_other_spellings_of_an_address_are_no_host(host):
    with pytest.raises(ValueError):
        parse_host(host)


@pytest.mark.parametrize(
    "rule",
    [
        "https://a.test",
        "a.test/x",
        "a.*",
        "*a.test",
        "a b",
        "a.test:0",
        "a:b",
        "10.0.0.1/8",
        "*.1.2.3.4",
    ],
)
def test_a_bad_rule_is_named(rule):
    with pytest.raises(ar.ConfigError, match="is not a rule such as") as caught:
        ar.Network(block=[rule])
    assert rule in str(caught.value)


def test_any_text_is_a_rule_or_a_value_error(rng):
    parsed = 0
    for _ in range(500):
        text = "".join(
            rng.choices([*"*.:/[]%1a-é\0 ", "::", "10.0.0.0", "x.y"], k=rng.randrange(6))
        )
        with suppress(ValueError):
            Rule.parse(text).matches("x.y", 1)
            parsed += 1
    assert 0 < parsed < 500
