"""Where the package keeps its compiled parts, in a wheel and in a build tree alike."""

from pathlib import Path

from allfold import _core

PREFIX = Path(_core.__file__).parent
LIBEXEC = PREFIX / "libexec" / "allfold"
NCCL_LIBRARY = PREFIX / "lib" / "allfold" / "libnccl.so.2"
