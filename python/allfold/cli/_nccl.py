"""`allfold nccl-path`, and preloading that library for `allfold run --nccl`."""

from __future__ import annotations

import argparse
import os

from allfold._paths import NCCL_LIBRARY


def add_parser(subparsers: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = subparsers.add_parser(
        "nccl-path",
        help="print where Allfold's libnccl.so.2 is",
        description="Prints the path of Allfold's libnccl.so.2, which stands in for NCCL's.",
    )
    parser.set_defaults(run=lambda _arguments: _print_path())


def _print_path() -> int:
    print(_library())
    return 0


def _library() -> str:
    # The loader only warns about a preload that it cannot find, and then uses NVIDIA's.
    if not NCCL_LIBRARY.is_file():
        raise SystemExit(f"allfold: {NCCL_LIBRARY} is missing; install Allfold again")
    return str(NCCL_LIBRARY.resolve())


def preloading() -> dict[str, str]:
    """The variables that make a program, and all that it starts, use the library."""
    library = _library()
    if " " in library or ":" in library:
        raise SystemExit(
            f"allfold: LD_PRELOAD cannot hold {library}, because it has a space or a colon;"
            " install Allfold under another path"
        )
    # Last, since a profiler or sanitizer that is already there must stay in front.
    earlier = os.environ.get("LD_PRELOAD", "").replace(":", " ").split()
    others = [name for name in earlier if not os.path.basename(name).startswith("libnccl.so")]
    return {"LD_PRELOAD": ":".join([*others, library])}
