"""The keyword arguments of everything that makes a communicator."""

import datetime
import numbers
from typing import TypedDict

from allfold import _core
from allfold._devices import to_device
from allfold._errors import InvalidArgumentError
from allfold._limits import show, to_float
from allfold._nccl import NCCLConfig

_MOST_NAME_BYTES = 256


class Options(TypedDict, total=False):
    """One that is left out or None takes its ALLFOLD_* variable's value, then the default."""

    device: object
    timeout: float | datetime.timedelta | None
    algorithm: str | None
    protocol: str | None
    instruction_set: str | None
    relaxed: bool | None
    check_finite: bool | None
    name: str | None


def to_seconds(timeout: object) -> float | None:
    if timeout is None:
        return None
    seconds = timeout.total_seconds() if isinstance(timeout, datetime.timedelta) else timeout
    if not isinstance(seconds, numbers.Real) or not to_float("timeout", seconds) >= 0:
        raise InvalidArgumentError(f"timeout is {show(timeout)}, not a number of seconds")
    return float(seconds)


def _encoded_name(options: Options, config: object) -> bytes:
    # Something else in its place, such as a device or a timeout, must not be silently ignored.
    if config is not None and not isinstance(config, NCCLConfig):
        raise InvalidArgumentError(f"config is {config!r}, not an NCCLConfig")
    name = options.get("name")
    if name is None and config is not None and config.comm_name is not None:
        # NCCL has no limit, so a long one is cut short.
        encoded = str(config.comm_name).encode(errors="backslashreplace").partition(b"\0")[0]
        return encoded[:_MOST_NAME_BYTES].decode(errors="ignore").encode()
    if name is not None and not isinstance(name, str):
        raise InvalidArgumentError(f"name is {show(name)}, not a string")
    return (name or "").encode(errors="backslashreplace")


def to_library(options: Options, config: object = None) -> _core.ParsedOptions:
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
        options.get("check_finite"),
        _encoded_name(options, config),
    )
