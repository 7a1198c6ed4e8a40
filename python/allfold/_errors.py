"""The exceptions, one for each kind of failure in the library. docs/errors.md explains each."""

import builtins
import re
from collections.abc import Iterable


class Error(RuntimeError):
    """Base of all of Allfold's exceptions.

    Attributes:
        ranks: The ranks at fault, ascending: those that disagreed, died, were late or aborted.
        call: The number of the call that failed, from 1 on each communicator; 0 for none.
    """

    def __init__(self, message: str, ranks: Iterable[int] = (), call: int = 0) -> None:
        super().__init__(message)
        self.ranks = tuple(ranks)
        self.call = call

    def __reduce__(self) -> tuple[type["Error"], tuple[object, ...], dict[str, object]]:
        return type(self), self.args, self.__dict__


class NcclInvalid(Error):
    """What nccl4py raises for a caller's mistake: the base of the next two."""


class InvalidArgumentError(NcclInvalid, ValueError):
    """An argument or setting was refused. Nothing was written; the communicator still works."""


class UsageError(NcclInvalid):
    """A call came at the wrong time or place: after destroy, after fork, from two threads."""


class MismatchError(Error):
    """Two ranks passed different operations, types, operators, counts or roots."""


class PeerLostError(Error):
    """A rank's process died, or a rank left while others still needed it."""


class TimeoutError(Error, builtins.TimeoutError):
    """Ranks are alive but did not arrive in time."""


class AbortedError(Error):
    """A rank called abort, or was interrupted in a call."""


class ResourceError(Error):
    """The system refused memory, descriptors or threads."""


class CudaError(Error):
    """CUDA failed or is not there."""


class NonFiniteError(Error):
    """With `check_finite`: some ranks' inputs to a reduction hold a NaN or an infinity."""


class DivergenceError(Error):
    """`check_equal` found ranks whose buffers differ. The communicator still works."""


# In the order of the C++ ErrorKind.
_BY_KIND = (
    InvalidArgumentError,
    UsageError,
    MismatchError,
    PeerLostError,
    TimeoutError,
    AbortedError,
    ResourceError,
    CudaError,
    NonFiniteError,
    DivergenceError,
)
for _type in (Error, NcclInvalid, *_BY_KIND):
    _type.__module__ = "allfold"

# The library gives a refused argument by its C++ name, after the operation and a colon.
_PYTHON_NAMES = (
    (r"(?<=: )(send|recv) (?=has|is|at|\()", r"\1buf "),
    (r"\b(but|of|overlaps) (send|recv)\b", r"\1 \2buf"),
    (r"^(send|recv): data\b", r"\1: \1buf"),
    (r"(: |but |so |equal |_)pieces\b", r"\1counts"),
    (r"(?<=: )exclude\b", "exclude_ranks"),
    (r"^(grow: )?size is", r"\1nranks is"),
    (r"^unique id", "unique_id"),
    (r"no_color \(-1\)", "None"),
)


def from_library(kind: int, message: str, ranks: list[int], call: int) -> Error:
    """The exception for a C++ `allfold::Error`."""
    error_type = _BY_KIND[kind]
    if error_type is InvalidArgumentError:
        for cpp, python in _PYTHON_NAMES:
            message = re.sub(cpp, python, message)
    return error_type(message, ranks, call)
