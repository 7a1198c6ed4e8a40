"""Lets the error of a group that PyTorch has no record of reach the caller.

When a call fails, PyTorch looks its group up for a debug log. If there is a default group and the
lookup fails, its ValueError takes the place of the call's error.
"""

import functools
from typing import Any

from torch.distributed import c10d_logger


@functools.cache
def install() -> None:
    describe = c10d_logger._get_msg_dict

    def describe_any(function: str, /, *arguments: Any, **keywords: Any) -> Any:
        try:
            return describe(function, *arguments, **keywords)
        except ValueError:
            return {"func_name": function}

    c10d_logger._get_msg_dict = describe_any
