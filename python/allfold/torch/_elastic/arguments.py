"""Refuses the trainer's arguments if they are invalid, or if the result would follow the ranks."""

import numbers
from collections.abc import Iterable

import torch

from allfold._errors import InvalidArgumentError
from allfold._limits import show

_TRAINED_TYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


def whole_number(name: str, value: object, least: int, most: int = 2**62) -> int:
    if not isinstance(value, numbers.Integral) or not least <= int(value) <= most:
        limit = "up" if most == 2**62 else f"to {most}"
        raise InvalidArgumentError(
            f"{name} is {show(value)}, not a whole number from {least} {limit}"
        )
    return int(value)


def check_max_grad_norm(value: object) -> None:
    if value is not None and not (isinstance(value, numbers.Real) and float(value) > 0):
        raise InvalidArgumentError(f"max_grad_norm is {show(value)}, not a positive number or None")


def check_stateful(objects: Iterable[object]) -> None:
    for each in objects:
        if not hasattr(each, "state_dict") or not hasattr(each, "load_state_dict"):
            raise InvalidArgumentError(
                f"a {type(each).__name__} has no state_dict() and load_state_dict(), so a "
                "replacement could not be given its state"
            )


def check_scheduler(scheduler: object) -> None:
    if isinstance(scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau):
        raise InvalidArgumentError(
            "scheduler needs a metric; pass it in stateful, and call its step() in the loop"
        )


def device_of(model: object) -> torch.device:
    """Checks the model too."""
    if not isinstance(model, torch.nn.Module):
        raise InvalidArgumentError(f"model is of type {type(model).__name__}, not torch.nn.Module")
    for module in model.modules():
        if isinstance(module, torch.nn.parallel.DistributedDataParallel | torch.nn.SyncBatchNorm):
            raise InvalidArgumentError(
                f"model holds a {type(module).__name__}, whose result follows the number of ranks"
            )
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if torch.nn.parameter.is_lazy(tensor):
            raise InvalidArgumentError(f"{name} has no shape yet; run one forward pass first")
        if tensor.layout != torch.strided or hasattr(tensor, "device_mesh"):
            raise InvalidArgumentError(f"{name} is sparse or sharded, not a dense local tensor")
    for name, parameter in model.named_parameters():
        if parameter.is_complex() or (
            parameter.requires_grad and parameter.dtype not in _TRAINED_TYPES
        ):
            raise InvalidArgumentError(f"{name} is {parameter.dtype}, which cannot be trained")
    devices = {each.device for each in model.parameters()}
    if len(devices) != 1 or not devices.isdisjoint({torch.device("meta")}):
        found = ", ".join(sorted(map(str, devices))) or "no device, as it has none"
        raise InvalidArgumentError(f"model's parameters must be on one device, but are on {found}")
    return devices.pop()


def check_optimizer(optimizer: object, model: torch.nn.Module) -> None:
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise InvalidArgumentError(
            f"optimizer is of type {type(optimizer).__name__}, not torch.optim.Optimizer"
        )
    known = set(model.parameters())
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if parameter not in known:
                raise InvalidArgumentError(
                    f"optimizer has a parameter of shape {tuple(parameter.shape)} that is not "
                    "model's; put all that is trained in one module"
                )
