"""The readers take any bytes, and raise only their documented errors."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import anyruntime as ar

from ..fuzz import readers
from ..support.damage import damaged

_FIELDS = {
    "mode": st.integers() | st.none(),
    "mtime": st.integers() | st.floats(),
    "target": st.sampled_from(["../outside", "../outside/new", "..", "", "\0", "a" * 5000, 1]),
}
_NAMES = st.sampled_from(["a", "b", "..", "", "../outside/a", "a/b", "\0", "\ud800", "n" * 256])
_RECORDS = st.builds(
    lambda kind, name, fields: readers.record(kind, name, **fields),
    st.sampled_from(["file", "folder", "link", "pipe"]),
    st.just("a") | _NAMES,
    st.just({}) | st.fixed_dictionaries({}, optional=_FIELDS),
)
_TOML_VALUES = st.recursive(
    st.sampled_from(
        [
            *("true", "0", "-1", "0xffffffffffffffff", "1e400", "nan", "1979-05-27", "07:32:00"),
            *('""', '" "', '"a"', '"/a"', '"a:/b"', '"~nobody-at-all"', '"\\u0000"', '"²"'),
            *("9" * 5000, "0x" + "f" * 5000, f'"{"9" * 5000}"'),
        ]
    ),
    lambda inner: (
        st.lists(inner, max_size=2).map(lambda items: f"[{', '.join(items)}]")
        | st.builds(
            "{{ {} = {} }}".format,
            st.sampled_from(
                [
                    *("a", '""', "self", "allow", "files", "source", "nofile", "key", "name"),
                    *("spec", "metadata", "labels", "containers", "HostConfig", "Labels"),
                ]
            ),
            inner,
        )
    ),
    max_leaves=3,
)


@pytest.mark.parametrize("target", readers.SEEDS, ids=lambda target: target.__name__)
@given(data=st.data())
def test_any_bytes(target, data):
    words = [b'"', b"../", b"\0", b"[", b"-1", b"9" * 30]
    target(data.draw(damaged(readers.SEEDS[target], words) | st.binary()))


@given(st.lists(_RECORDS | st.just(readers.END), max_size=10))
def test_any_records_in_a_tree(records):
    readers.trees(readers.record("folder", ".") + b"".join(records))


@pytest.mark.parametrize("backend", ar.backend_names())
@settings(max_examples=200)
@given(data=st.data())
def test_any_value_for_any_option_of_a_profile(backend, data):
    options = list(ar.backend_class(backend).config_class.model_fields)
    option, value = data.draw(st.sampled_from(options)), data.draw(_TOML_VALUES)
    readers.profiles(f'type = "{backend}"\n{option} = {value}'.encode())
