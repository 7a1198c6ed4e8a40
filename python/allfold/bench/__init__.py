"""`allfold bench`. The timing loops are in a C++ worker; this package starts it and reports."""

from allfold.bench.arguments import add_parser

__all__ = ["add_parser"]
