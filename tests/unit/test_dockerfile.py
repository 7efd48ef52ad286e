"""Reading a Dockerfile, and the messages of a BuildKit session."""

import io
import random

import pytest

from anyruntime._engine.buildkit.grpc import Message, encode
from anyruntime._images.build_context import BuildContext, read_dockerfile
from anyruntime._images.dockerfile import Base, Dockerfile, Lexer


def bases(text, target=None, skips_stages=False, **arguments):
    predefined = {"TARGETARCH": "arm64", "BUILDPLATFORM": "linux/amd64"}
    return Dockerfile(text.encode()).bases(arguments, predefined, target, skips_stages)


def names(text, *args, **arguments):
    return [base.name for base in bases(text, *args, **arguments)]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            "\ufefffrom a:1 as One\r\nFROM one\r\nFROM scratch\r\n  FROM\t\\ \r\n# c\r\n\r\nc",
            "a:1 c",
        ),
        ("FROM a\nRUN psql <<SQL\nSELECT 1\nFROM users\nSQL\nFROM b", "a b"),
        ("FROM a\nCOPY <<-'A B' <<\"C\" /\n\tFROM x\n\tA B\nFROM y\n C\nC\nFROM b", "a b"),
        ("FROM a\nRUN cat 3<< END\nFROM x\nEND\nONBUILD RUN <<END\nFROM y\nEND", "a"),
        ("FROM a\nRUN echo '<<END' \"a <<END\" <<<END\nFROM b\nEND", "a b"),
        ("FROM a\nENV X=<<END\nFROM b\nEND", "a b"),
        ("FROM a\nRUN echo $((1 << 2))\nFROM b", "a b"),
        ("FROM a\nRUN echo \\\nFROM x", "a"),
        ("# escape=`\nFROM a\nRUN echo \\\nFROM `\nb", "a b"),
        ("# a comment\n# escape=`\nFROM a\nRUN echo `\nFROM b", "a b"),
        ("FROM a AS x\nCOPY --from=X / /\nCOPY --from=0 --link / /\nCOPY --from='b' / /", "a b"),
        ("FROM a\nRUN --mount=type=bind,from=b,target=/b ls --from=x", "a b"),
        ("ARG A=a B='b c' N\nARG T=${A}:1\nFROM $T$N\nARG A=late\nFROM $A", "a:1 a"),
        ("FROM a AS s-arm64\nFROM s-$TARGETARCH", "a"),
    ],
)
def test_the_images_of_a_dockerfile(text, expected):
    assert names(text) == expected.split()


def test_an_argument_counts_only_if_it_is_declared():
    assert names("ARG A=a\nFROM $A${B:-b}", A="given-", B="ignored") == ["given-b"]


def test_buildkit_needs_only_what_the_target_needs():
    text = "FROM a AS a\nFROM b AS b\nFROM c AS c\nCOPY --from=a / /\nFROM d"
    assert names(text, None, True) == ["d"]
    assert names(text, "C", True) == ["a", "c"]
    assert names(text, "c", False) == ["a", "b", "c"]


def test_a_stage_passes_its_platform_on():
    text = "FROM --platform=$BUILDPLATFORM a AS s\nFROM s\nCOPY --from=b / /\nFROM c"
    assert bases(text) == [Base("a", "linux/amd64"), Base("b", "linux/amd64"), Base("c", None)]


@pytest.mark.parametrize(
    ("word", "expected"),
    [
        ("${E:-x}${E-y}${U-z}", "xz"),
        ("${V:+x}${E:+y}${E+z}${U+w}", "xz"),
        ("${U:-${E:-$V}}", "3.12.1"),
        ("'$V'\"$V\"\\$V", "$V3.12.1$V"),
        ("${V%.*}|${V%%.*}|${V#*.}|${V##*.}|${V%x}", "3.12|3|12.1|1|3.12.1"),
        ("${V/./-}|${V//./}|${V:?}", "3-12.1|3121|3.12.1"),
        *[(word, None) for word in ("${V", "${U:?}", "${V/*./}", "${V^^}", "${U:-" * 50)],
    ],
)
def test_substitution(word, expected):
    assert Lexer("\\").expand(word, {"V": "3.12.1", "E": ""}) == expected


def test_arguments_cannot_multiply_without_end():
    assert names("ARG A=a\n" + "ARG A=$A$A$A$A\n" * 100 + "FROM $A") == [None]


def test_leaving_out_the_frontend_keeps_the_other_directives():
    dockerfile = Dockerfile(b"#Syntax = docker/dockerfile:1\n# check=skip=all\nFROM a")
    assert dockerfile.frontend == "docker/dockerfile:1"
    assert dockerfile.without_frontend().content == b"# escape=\\\n# check=skip=all\nFROM a"


def test_any_text_is_read_without_an_error():
    pieces = ["FROM ", "ARG ", "RUN ", "COPY ", "ONBUILD ", " AS ", "<<E", "<<-", "E", "a", "0"]
    pieces += ["--from=", "--mount=from=", "--platform="]
    pieces += [*"\n\n\n\n    \\`'\"${}:-+#%/=\t\0", "# syntax=", "# escape=`", "\udcff"]
    chance, found = random.Random(13), 0
    for _ in range(3000):
        text = "FROM " * chance.randrange(2) + "".join(chance.choices(pieces, k=40))
        dockerfile = Dockerfile(text.encode(errors="surrogateescape"))
        dockerfile.buildkit_features()
        dockerfile.sources()
        found += len(dockerfile.bases({"a": "b"}, {}, chance.choice([None, "a"]), True))
    assert found > 100


def test_a_message_is_framed_as_the_specification_shows():
    assert encode({1: 150, 2: b"testing"}) == bytes.fromhex("089601 1207") + b"testing"


def test_messages_survive_a_round_trip_and_bad_bytes_are_refused():
    chance = random.Random(13)
    for _ in range(500):
        number, data = chance.getrandbits(chance.randrange(1, 65)), chance.randbytes(200)
        encoded = encode({1: number, 300: data})
        message = Message(encoded)
        assert (message.integer(1), message.data(300), message.text(2)) == (number, data, "")
        with pytest.raises(ValueError, match="cut short"):
            Message(encoded[: -chance.randrange(1, 203)])


def test_linked_ignore_rules_bring_no_outside_file_into_the_context(tmp_path):
    (context := tmp_path / "context").mkdir()
    (tmp_path / "Dockerfile").write_text("FROM scratch")
    (tmp_path / "private").write_text("s3cret")
    (context / ".dockerignore").symlink_to(tmp_path / "private")
    scanned = BuildContext.scan(tmp_path, read_dockerfile(tmp_path), context)
    scanned.archive(archive := io.BytesIO(), with_dockerfile=True)
    assert b"FROM scratch" in archive.getvalue()
    assert b"s3cret" not in archive.getvalue()


@pytest.mark.parametrize(
    ("steps", "read"),
    [
        ("RUN ls a\nCOPY --from=x / /\nCOPY <<E /\nE\nADD https://a.invalid/x /", ""),
        ("COPY /a.txt ./d/e/ /x", "a.txt d d/e d/e/f d/e/up"),
        ('ADD ["*.t?t", "/x"]', "a.txt b.txt"),
        ("RUN --mount=src=d/g,target=/x --mount=type=cache,target=/y true", "d d/g"),
        ("COPY d /x", "d d/e d/e/f d/e/up d/g"),
        *[
            (steps, "Dockerfile a.txt b.txt d d/e d/e/f d/e/up d/g")
            for steps in (
                *("COPY . /", "COPY $A /", "COPY d/../b.txt /", "RUN --mount=target=/x true"),
                *("COPY d/e/up/b.txt /", "COPY d d/e/up /", "ONBUILD COPY a.txt /"),
            )
        ],
    ],
)
def test_a_context_holds_what_the_steps_may_read(tmp_path, steps, read):
    (tmp_path / "d/e").mkdir(parents=True)
    for name in ("a.txt", "b.txt", "d/g", "d/e/f"):
        (tmp_path / name).touch()
    (tmp_path / "d/e/up").symlink_to("../..")
    (tmp_path / "Dockerfile").write_text(text := f"FROM a\n{steps}")
    dockerfile = Dockerfile(text.encode())
    context = BuildContext.scan(tmp_path, dockerfile, None, dockerfile.sources())
    assert list(context.files) == read.split()


def test_the_target_stage_is_an_argument():
    text = "FROM a AS for-test\nFROM for-$TARGETSTAGE AS Test"
    assert names(text) == names(text, "test") == ["a"]
