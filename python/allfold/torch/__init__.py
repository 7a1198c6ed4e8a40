"""The back end of torch.distributed: `init_process_group("allfold")`.

PyTorch finds it by itself; import this for the names below and for
`torch.ops.allfold`, or where TORCH_DEVICE_BACKEND_AUTOLOAD is 0. docs/pytorch.md is the manual.
"""

from _allfold_torch import register as _register
from allfold.torch._backend import process_group
from allfold.torch._diagnostics import check_equal, statistics
from allfold.torch._elastic import ElasticTrainer
from allfold.torch._operators import all_reduce_rms_norm

__all__ = ["ElasticTrainer", "all_reduce_rms_norm", "check_equal", "process_group", "statistics"]

_register()
