"""What all ranks must share for one result, in a record of fixed size that they can compare."""

import hashlib
import json
from collections.abc import Mapping

import torch

from allfold._errors import MismatchError

DESCRIPTION_BYTES = 2048
_LONGEST_VALUE = 100


def describe(model: torch.nn.Module, device: torch.device, settings: Mapping[str, object]) -> bytes:
    tensors = [*model.named_parameters(), *model.named_buffers()]
    layout = [(name, tuple(each.shape), each.stride(), each.dtype) for name, each in tensors]
    checksum = hashlib.sha256(repr(layout).encode()).hexdigest()[:8]
    facts = {
        **settings,
        "model": f"{len(tensors)} tensors, whose names, shapes and types have checksum {checksum}",
        "device": device.type,
    }
    if settings["deterministic"]:
        facts["PyTorch"] = torch.__version__
        if device.type == "cuda":
            facts["GPU"] = torch.cuda.get_device_name(device)
        else:
            facts["ATEN_CPU_CAPABILITY"] = torch.backends.cpu.get_cpu_capability()
    record = json.dumps({name: str(value)[:_LONGEST_VALUE] for name, value in facts.items()})
    return record.encode().ljust(DESCRIPTION_BYTES)[:DESCRIPTION_BYTES]


def require_equal(first_owner: str, first: bytes, second_owner: str, second: bytes) -> None:
    theirs = json.loads(second)
    for name, value in json.loads(first).items():
        if theirs.get(name) != value:
            raise MismatchError(
                f"the ranks differ in {name}: {first_owner} has {value}, "
                f"and {second_owner} has {theirs.get(name)}"
            )
