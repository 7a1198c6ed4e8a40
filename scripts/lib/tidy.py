"""Usage: tidy.py CLANG_TIDY BUILD_FOLDER JOBS

Runs clang-tidy on every .cpp file. Most of its time goes to the standard headers, so it reads the
files that are compiled as one joined end to end; `#include` would hide them from the checks that
look only at the main file. Where it finds something, it reads them apart, to give the right lines.
"""

import json
import re
import shlex
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

ROOT = Path.cwd()


class Unit(NamedTuple):
    files: list[Path]
    flags: list[str]


def built_units(build: Path) -> list[Unit]:
    units = []
    for entry in json.loads((build / "compile_commands.json").read_text()):
        source = Path(entry["file"])
        files = [source]
        if source.name.startswith("unity_"):
            files = [*map(Path, re.findall(r'#include "(.*)"', source.read_text()))]
        ours = [
            file
            for file in files
            if file.suffix == ".cpp" and ROOT in file.parents and ROOT / ".venv" not in file.parents
        ]
        words = shlex.split(entry["command"])
        if ours:
            units.append(Unit(ours, words[1 : words.index("-o")]))
    return units


def other_units(built: list[Unit]) -> list[Unit]:
    """The files that this build leaves out, such as the examples."""
    seen = {file for unit in built for file in unit.files}
    folders = ("examples", "src", "tests")
    found = {file for folder in folders for file in (ROOT / folder).rglob("*.cpp")}
    flags = ["-std=c++20", *(f"-I{ROOT / folder}" for folder in ("include", "src", "tests"))]
    return [Unit([file], flags) for file in sorted(found - seen)]


def findings(program: str, file: Path, flags: list[str]) -> str:
    command = [program, "--quiet", f"--config-file={ROOT / '.clang-tidy'}", str(file), "--"]
    ended = subprocess.run([*command, *flags, "-Wno-error"], capture_output=True, text=True)
    if ended.returncode == 0:
        return ""
    return f"{ended.stdout}{ended.stderr}{file}: exit status {ended.returncode}\n"


def check(program: str, unit: Unit) -> str:
    if len(unit.files) > 1:
        folders = [f"-iquote{folder}" for folder in {file.parent for file in unit.files}]
        with tempfile.NamedTemporaryFile(suffix=".cpp") as joined:
            joined.writelines(file.read_bytes() for file in unit.files)
            joined.flush()
            if not findings(program, Path(joined.name), [*unit.flags, *folders]):
                return ""
    return "".join(findings(program, file, unit.flags) for file in unit.files)


def main(program: str, build: str, jobs: str) -> int:
    units = built_units(Path(build))
    if not units:
        sys.exit(f"{build} compiles none of the project's files")
    units += other_units(units)
    with ThreadPoolExecutor(int(jobs)) as pool:
        report = "".join(pool.map(lambda unit: check(program, unit), units))
    print(report or f"No findings in {len({file for unit in units for file in unit.files})} files")
    return 1 if report else 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
