"""Allfold's nccl.h against each of NVIDIA's that is installed.

One program, written from the names in both, prints their values, layouts and types. It is compiled
with each header in turn.
"""

import os
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from allfold._paths import PREFIX

OURS = PREFIX / "include/allfold/nccl/nccl.h"
#: One-sided calls, and a helper for the size of an enumeration.
LEFT_OUT = re.compile(r"nccl(Put|Wait)?Signal.*|.*_dummy(_t)?|ncclResetDebugInit")
#: What changes from one release to the next.
VERSIONED = re.compile(
    r"NCCL_(MAJOR|MINOR|PATCH|SUFFIX|VERSION_CODE)|ncclNum\w+|sizeof nccl\w*Config_t"
    r"|NCCL_\w+_INITIALIZER\.(size|version)"
)
INITIALIZERS = {
    "NCCL_CONFIG_INITIALIZER": "ncclConfig_t",
    "NCCL_COLLCONFIG_INITIALIZER": "ncclCollConfig_t",
    "NCCL_SIM_INFO_INITIALIZER": "ncclSimInfo_t",
    "NCCL_ENCRYPTION_CONFIG_INITIALIZER": "ncclEncryptionConfig_t",
}
# In place of CUDA's headers, so that the test needs no toolkit.
CUDA_RUNTIME = """#include <stddef.h>
#define CUDART_VERSION 1
typedef struct CUstream_st* cudaStream_t;
typedef struct CUevent_st* cudaEvent_t;
"""
PROLOGUE = """#include <cstddef>
#include <iostream>
template <class T> const char* type() { return __PRETTY_FUNCTION__; }
template <class T> T printable(T value) { return value; }
const char* printable(const char* text) { return text ? text : "null"; }
template <class T> void show(const char* name, T value) {
  std::cout << name << '=' << printable(value) << std::endl;
}
"""


def installed_headers():
    folders = [Path(folder) / "nvidia/nccl/include" for folder in sys.path]
    folders += [Path("/usr/include"), Path("/usr/local/include")]
    folders += Path("/usr/local").glob("cuda*/include")
    folders += [Path(os.environ[name]) / "include" for name in ["CUDA_HOME"] if name in os.environ]
    found = {(folder / "nccl.h").resolve() for folder in folders}
    return sorted(path for path in found if path.is_file() and "NVIDIA CORP" in path.read_text())


@dataclass
class Compiler:
    folder: Path

    def __post_init__(self):
        (self.folder / "cuda_runtime.h").write_text(CUDA_RUNTIME)
        for name in ("fp16", "bf16", "fp8"):
            (self.folder / f"cuda_{name}.h").touch()

    def run(self, header, *options, source=""):
        command = ["c++", "-w", f"-I{self.folder}", "-include", header, *options, "-x", "c++", "-"]
        return subprocess.check_output(command, input=source, text=True, cwd=self.folder)

    def expressions(self, header):
        """For each thing that `header` declares, a name and an expression that describes it."""
        found = {}
        macros = re.findall(r"^#define (NCCL_\w+) \S", self.run(header, "-E", "-dM"), re.M)
        found |= {name: name for name in macros if name not in INITIALIZERS}
        for version in ("2, 8, 4", "2, 9, 6", "2, 32, 3"):
            found[f"NCCL_VERSION({version})"] = f"NCCL_VERSION({version})"
        text = self.run(header, "-E", "-P")
        for name in re.findall(r"\b(nccl[A-Z]\w+) ?\(", text):
            found[name] = f"type<decltype({name})>()"
        for name in re.findall(r"typedef struct \w+ ?\* ?(nccl\w+);", text):
            found[name] = f"type<{name}>()"
        for body, name in re.findall(r"typedef enum[^{]*{([^}]*)} ?(nccl\w+);", text):
            found[f"sizeof {name}"] = f"sizeof({name})"
            for value in re.findall(r"(?:^|,)\s*(\w+)", body):
                found[value] = f"static_cast<long>({value})"
        structure = r"typedef struct[^{;]*{((?:[^{}]|{[^{}]*})*)} ?(nccl\w+);"
        for body, name in re.findall(structure, text):
            found[f"sizeof {name}"] = f"sizeof({name})"
            for field in fields_of(body):
                found[f"{name}.{field} at"] = f"offsetof({name}, {field})"
                found[f"{name}.{field} type"] = f"type<decltype({name}{{}}.{field})>()"
                for macro in macros:
                    if INITIALIZERS.get(macro) == name:
                        found[f"{macro}.{field}"] = f"({name} {macro}).{field}"
        return {
            name: expression
            for name, expression in found.items()
            if not any(LEFT_OUT.fullmatch(word) for word in re.findall(r"\w+", name))
        }

    def evaluate(self, header, expressions):
        shows = "".join(f'show("{name}", {value});\n' for name, value in expressions.items())
        self.run(header, source=f"{PROLOGUE}int main() {{\n{shows}}}")
        printed = subprocess.check_output(self.folder / "a.out", text=True)
        # A structure's tag has the version in which it last changed.
        return dict(line.split("=", 1) for line in re.sub(r"_v\d{5}", "", printed).splitlines())


def fields_of(body):
    """The names in a structure's body. Those in a nested one come after its name and a dot."""
    nested = r"(?:struct|union) ?{([^}]*)} ?(\w+);"
    for inner, name in re.findall(nested, body):
        yield from (f"{name}.{field}" for field in fields_of(inner))
    yield from re.findall(r"(\w+)(?:\[\w+\])? ?[,;]", re.sub(nested, "", body))


@pytest.mark.parametrize("theirs", installed_headers(), ids=str)
def test_types_and_values_are_nvidias(theirs, tmp_path):
    compiler = Compiler(tmp_path)
    declared, our_names = compiler.expressions(theirs), compiler.expressions(OURS).keys()
    common = {name: declared[name] for name in declared if name in our_names}
    assert {"ncclAllReduce", "ncclFloat32", "NCCL_SPLIT_NOCOLOR"} < common.keys()
    assert {"ncclConfig_t.blocking at", "NCCL_CONFIG_INITIALIZER.magic"} < common.keys()
    expected, actual = compiler.evaluate(theirs, common), compiler.evaluate(OURS, common)
    their_version, our_version = (int(each["NCCL_VERSION_CODE"]) for each in (expected, actual))
    if their_version <= our_version:
        assert declared.keys() - our_names == set()
    if their_version == our_version:
        assert our_names - declared.keys() == set()
    else:
        for name in filter(VERSIONED.fullmatch, common):
            del expected[name], actual[name]
    assert actual == expected
