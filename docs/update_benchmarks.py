#!/usr/bin/env python3
"""Rewrites the tables and plots of docs/benchmarks.md, and then the README's figures from them.

Each folder is named after a subject of the page, and holds the output of that subject's commands.
Its contents replace the subject's table. Subjects without a folder keep theirs.
"""

import argparse
import sys
from pathlib import Path

from benchmark_tables.bench_reports import SUBJECTS, bench_paragraphs
from benchmark_tables.headlines import readme_from
from benchmark_tables.page import PAGE, with_block
from benchmark_tables.torch_reports import PARAGRAPHS

README = PAGE.parents[1] / "README.md"


def main() -> None:
    names = [*SUBJECTS, *PARAGRAPHS]
    parser = argparse.ArgumentParser(description=__doc__, epilog=f"Subjects: {', '.join(names)}.")
    parser.add_argument("folders", nargs="*", type=Path, metavar="FOLDER")
    parser.add_argument(
        "--check", action="store_true", help="only say whether the README agrees with the page"
    )
    arguments = parser.parse_args()
    page, readme = PAGE.read_text(encoding="utf-8"), README.read_text(encoding="utf-8")
    if arguments.check:
        if readme_from(page, readme) != readme:
            sys.exit("README.md disagrees with docs/benchmarks.md: run docs/update_benchmarks.py")
        return

    for folder in arguments.folders:
        if folder.name not in names or not folder.is_dir():
            parser.error(f"{folder} is not a folder that is named after a subject")
        paragraphs = PARAGRAPHS.get(folder.name, bench_paragraphs)
        page = with_block(page, folder.name, paragraphs(folder))
        names.remove(folder.name)
    README.write_text(readme_from(page, readme), encoding="utf-8")
    PAGE.write_text(page, encoding="utf-8")
    print(f"Tables that were not replaced: {', '.join(names) or 'none'}")


if __name__ == "__main__":
    main()
