"""The keyword arguments of everything that makes a communicator."""

import datetime
import numbers
from typing import TypedDict

from allfold import _core
from allfold._devices import to_device
from allfold._errors import InvalidArgumentError
from allfold._limits import show, to_float


class Options(TypedDict, total=False):
    """One that is left out or None takes its ALLFOLD_* variable's value, then the default."""

    device: object
    timeout: float | datetime.timedelta | None
    algorithm: str | None
    protocol: str | None
    instruction_set: str | None
    relaxed: bool | None


def to_seconds(timeout: object) -> float | None:
    if timeout is None:
        return None
    seconds = timeout.total_seconds() if isinstance(timeout, datetime.timedelta) else timeout
    if not isinstance(seconds, numbers.Real) or not to_float("timeout", seconds) >= 0:
        raise InvalidArgumentError(f"timeout is {show(timeout)}, not a number of seconds")
    return float(seconds)


def to_library(options: Options) -> _core.ParsedOptions:
    for name in options.keys() - Options.__annotations__.keys():
        raise TypeError(
            f"unexpected option {name!r}; there are {', '.join(Options.__annotations__)}"
        )
    device = options.get("device")
    return _core.ParsedOptions.make(
        None if device is None else to_device(device),
        to_seconds(options.get("timeout")),
        options.get("algorithm"),
        options.get("protocol"),
        options.get("instruction_set"),
        options.get("relaxed"),
    )
