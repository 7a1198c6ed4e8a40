"""The lint check that no C++ type name is defined twice."""

import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "scripts/lib/type_names.py"


def check(folder, second):
    """Runs the check on a file that defines `Name`, and one that holds `second`."""
    (folder / "first.hpp").write_text("struct Name {};\n")
    (folder / "second.cu").write_text(f"// A comment.\n{second}\n")
    return subprocess.run(
        [sys.executable, SCRIPT, folder], capture_output=True, text=True, check=False
    )


@pytest.mark.parametrize(
    "code",
    [
        "class ALLFOLD_API Name final : public a::Base<int> {};",
        "struct alignas(sizeof(long)) [[nodiscard]] Name {};",
        "template <class T> requires Small<T> struct Name {};",
        "struct Outer::Name {};",
        "union Name { int x; };",
        "enum class Name : std::uint8_t { a };",
        "enum Name { a };",
        "void f() { struct Name {} const local; }",
        "typedef struct { struct { int x; } inner; } Name;",
        "typedef struct Name { int x; } Name;",
        "int a = 1'000; struct Name {}; int b = 1'000;",
        'char quote = \'"\'; struct Name {}; auto url = "a://b";',
    ],
)
def test_a_second_definition_is_named(tmp_path, code):
    ended = check(tmp_path, code)
    assert ended.returncode == 1
    places = f"{tmp_path}/first.hpp:1, {tmp_path}/second.cu:2"
    assert ended.stdout == f"Name is defined more than once: {places}\n"


@pytest.mark.parametrize(
    "code",
    [
        "class Name; friend class Name;",
        "struct Name variable {};",
        "template <> struct Name<int> : Base {};",
        "template <class Name> void f(Name) {}",
        "auto f = []<class Name>(Name) {};",
        '/* struct Name {}; */ auto text = "struct Name {";',
    ],
)
def test_other_mentions_pass(tmp_path, code):
    ended = check(tmp_path, code)
    assert (ended.returncode, ended.stdout, ended.stderr) == (0, "", "")
