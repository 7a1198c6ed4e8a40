"""`allfold bench` and `allfold tune`. They start a C++ worker, which has the timing loops."""

from allfold.bench.arguments import add_parser

__all__ = ["add_parser"]
