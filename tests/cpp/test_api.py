"""The cases of the C and C++ programs in this folder, under the sanitizers."""

import re

import pytest

from .programs import PREFIX, ROOT, SYMWIN, Project, output, run

HERE = ROOT / "tests/cpp"


def cases(*programs, ending=""):
    pattern = re.compile(rf"^CASE\((\w*{ending})\)", re.MULTILINE)
    found = [(name, pattern.findall((HERE / f"{name}.cpp").read_text())) for name in programs]
    return pytest.mark.parametrize(
        ("program", "case"), [(name, case) for name, own in found for case in own]
    )


@cases("messaging", "requests")
def test_messaging(programs, program, case):
    output(programs[program], case)


@cases("communicator", "experts")
def test_a_communicator(build, program, case):
    output(build("address")[program], case)


@cases("communicator", "experts", ending="anywhere")
def test_a_communicator_on_the_mock(build, mock, program, case):
    output(build("address")[program], case, **mock, SYMWIN_DEVICE="cuda")


@pytest.fixture(scope="module")
def for_a_gpu(gpu, tmp_path_factory):
    """The programs without the mock, and without sanitizers."""
    return Project(HERE, tmp_path_factory.mktemp("gpu"), CMAKE_PREFIX_PATH=PREFIX)


@cases("communicator", "experts", ending="anywhere")
def test_a_communicator_on_a_gpu(for_a_gpu, program, case):
    output(for_a_gpu[program], case, SYMWIN_DEVICE="cuda:0")


def test_bad_handles_and_structs(programs):
    output(programs["handles"])


def test_an_exception_in_a_callback_is_printed(build):
    ended = run(build("address")["requests"], "a_callback_hears_of_every_kind_of_end")
    assert ended.stderr == "symwin: a callback threw an exception: on purpose\n"


@pytest.mark.parametrize(
    ("sanitizer", "mistake", "report"),
    [("thread", "race", "data race"), ("address", "use_after_free", "heap-use-after-free")],
)
def test_the_sanitizers_see_a_mistake(build, sanitizer, mistake, report):
    ended = run(build(sanitizer)["requests"], mistake)
    assert ended.returncode != 0 and report in ended.stderr


def test_the_library_exports_what_the_header_declares_and_all_of_it_is_used():
    header = (PREFIX / "include/symwin.h").read_text()
    declared = set(re.findall(r"^\w.*[ *](symwin_\w+)\(", header, re.MULTILINE))
    symbols = output("nm", "--dynamic", "--defined-only", PREFIX / "lib/libsymwin.so")
    assert set(re.findall(r" T (\w+)", symbols)) == declared
    users = [*PREFIX.glob("include/symwin/host/*"), *ROOT.glob("tests/*/*.c")]
    assert declared <= set(re.findall(r"symwin_\w+", "".join(path.read_text() for path in users)))


def test_the_header_is_plain_c(tmp_path):
    source = tmp_path / "plain.c"
    source.write_text("#include <symwin.h>\n")
    flags = output(*SYMWIN, "info", "--cflags").strip()
    output("cc", "-std=c89", "-Wall", "-Werror", "-fsyntax-only", flags, source)
