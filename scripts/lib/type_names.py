"""Fails if two C++ types in the given folders have the same name, in whatever scopes.

A reader who searches for a name should find one definition. This counts every struct, class, union
and enumeration, and the names that C's `typedef struct {...} name;` gives them. A specialisation of
a template is no new type name, and neither is an alias.
"""

import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

SUFFIXES = {".c", ".cpp", ".cu", ".cuh", ".h", ".hpp"}

#: The language asks for this name in every coroutine's return type.
REQUIRED_NAMES = {"promise_type"}

COMMENT_OR_LITERAL = re.compile(
    r"""//[^\n]* | /\*.*?\*/
      | R"(?P<fence>\w*)\(.*?\)(?P=fence)"
      | "(?:[^"\\\n]|\\.)*"
      | (?<![0-9A-Fa-f])'(?:[^'\\\n]|\\.)+'  # Not the separator in 1'000.
    """,
    re.VERBOSE | re.DOTALL,
)
ATTRIBUTE = re.compile(
    r"""\[\[.*?\]\] | \bALLFOLD_API\b
      | \b(?:alignas|__align__|__attribute__)\s*\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\)
    """,
    re.VERBOSE,
)
# `struct stat facts {}` declares a variable, and a specialisation has `<` after its name.
DEFINITION = re.compile(
    r"""\b(?:struct|class|union|enum)\s+
        (?:\w+(?:<[^<>]*>)?::)*(?P<name>\w+)\s*
        (?:final\s*)?(?::(?!:)[^;{]*)?\{
    """,
    re.VERBOSE,
)
TYPEDEF = re.compile(r"\btypedef\b[^;{]*\{")
DECLARATOR = re.compile(r"\s*(\w+)")


def end_of_braces(code: str, start: int) -> int:
    """The position after the brace that closes the one before `start`."""
    depth = 1
    for position in range(start, len(code)):
        depth += {"{": 1, "}": -1}.get(code[position], 0)
        if depth == 0:
            return position + 1
    return len(code)


def definitions(source: str) -> Iterator[tuple[str, int]]:
    """The name and the line of each type that `source` defines."""
    code = source
    for noise in (COMMENT_OR_LITERAL, ATTRIBUTE):
        code = noise.sub(lambda found: " " + "\n" * found[0].count("\n"), code)
    found = {(match["name"], match.end()) for match in DEFINITION.finditer(code)}
    for match in TYPEDEF.finditer(code):
        if declarator := DECLARATOR.match(code, end_of_braces(code, match.end())):
            found.add((declarator[1], match.end()))
    for name, position in sorted(found):
        yield name, code.count("\n", 0, position) + 1


def repeated_names(folders: list[Path]) -> dict[str, list[str]]:
    places: defaultdict[str, list[str]] = defaultdict(list)
    for path in sorted(path for folder in folders for path in folder.rglob("*")):
        if path.suffix in SUFFIXES:
            for name, line in definitions(path.read_text(encoding="utf-8")):
                places[name].append(f"{path}:{line}")
    return {
        name: found
        for name, found in places.items()
        if len(found) > 1 and name not in REQUIRED_NAMES
    }


if __name__ == "__main__":
    repeated = repeated_names([Path(folder) for folder in sys.argv[1:]])
    for name in sorted(repeated):
        print(f"{name} is defined more than once: {', '.join(repeated[name])}")
    sys.exit(1 if repeated else 0)
