"""`python -m allfold.torch` builds the back end ahead of its first use, and prints where it is."""

import sys

from allfold.torch import _build

try:
    print(_build.build())
except _build.BuildError as error:
    sys.exit(str(error))
