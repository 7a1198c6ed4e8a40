"""Usage: disassembly.py LIBRARY_FOR_SM_90 LIBRARY_FOR_SM_100

Checks the machine code of the multimem algorithms, which no GPU at hand can run.
"""

import os
import re
import shutil
import subprocess
import sys
from importlib import metadata

#: With each one's name for adding 16-bit floats in float32. A plain `ADD` would add in 16 bits.
ARCHITECTURES = {"sm_90": "F32ADD", "sm_100": "HPADD"}
KERNELS = {
    "run_generic": "_ZN7allfold3gpu11run_genericENS0_9PayloadOfILm800EEEi",
    "run_nvls_test": "_ZN7allfold3gpu13run_nvls_testENS_8protocol7NvlsSumE",
}
#: Sums in float32 or wider, rounded to nearest, with subnormals kept and at system scope.
SUMS = {
    "LDGMC.E.{wide}.BF16x8.RN.STRONG.SYS",
    "LDGMC.E.{wide}.F16x8.RN.STRONG.SYS",
    "LDGMC.E.ADD.F32x4.RN.STRONG.SYS",
    "LDGMC.E.ADD.F64.RN.STRONG.SYS",
}
#: `multimem.st` has no instruction of its own: the address makes it a multicast.
STORE = "STG.E.128.STRONG.SYS"


def _tool(name: str) -> str:
    """From the toolkit, or else from NVIDIA's Python package."""
    if found := shutil.which(name):
        return found
    files = metadata.files(f"nvidia-cuda-{name}") or []
    return next(str(file.locate()) for file in files if file.name == name)


def _instructions(library: str, architecture: str, symbol: str) -> set[str]:
    listing = subprocess.run(
        [_tool("cuobjdump"), "-sass", "-arch", architecture, "-fun", symbol, library],
        env={**os.environ, "NVDISASM_PATH": os.path.dirname(_tool("nvdisasm"))},
        capture_output=True,
        text=True,
        check=True,
    )
    return set(re.findall(r"\b(?:LDGMC|STG)\.\S+", listing.stdout))


def main(libraries: list[str]) -> int:
    wrong = 0
    for library, (architecture, wide) in zip(libraries, ARCHITECTURES.items(), strict=True):
        expected = {each.format(wide=wide) for each in SUMS}
        for kernel, symbol in KERNELS.items():
            found = _instructions(library, architecture, symbol)
            sums = {each for each in found if each.startswith("LDGMC")}
            if sums != expected or STORE not in found:
                print(f"{kernel} for {architecture} has {sorted(found)}")
                wrong += 1
    print(f"{wrong} of {len(ARCHITECTURES) * len(KERNELS)} kernels lack the expected instructions")
    return min(wrong, 1)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
