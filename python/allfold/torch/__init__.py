"""The back end of torch.distributed: `init_process_group("allfold")`.

PyTorch finds it by itself; import this only where TORCH_DEVICE_BACKEND_AUTOLOAD is 0.
docs/pytorch.md is the manual.
"""

from _allfold_torch import register as _register

_register()
