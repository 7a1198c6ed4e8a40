"""What ALLFOLD_LOG=info prints."""

import os
import sys


def info(text: str) -> None:
    if os.environ.get("ALLFOLD_LOG", "").strip().lower() == "info":
        # One write, so that the lines of different ranks do not mix.
        print(f"allfold: {text}\n", end="", file=sys.stderr, flush=True)
