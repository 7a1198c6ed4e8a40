"""Sends vLLM's tensor-parallel collectives to Allfold. docs/serving.md is the manual.

Every vLLM process loads this. So it stands outside the `allfold` package, and does nothing unless
VLLM_PLUGINS names it. It is no platform plug-in, because vLLM allows only one of those, and loads
none if VLLM_TARGET_DEVICE is "cpu".
"""

import os
from typing import Any

NAME = "allfold"


def register() -> None:
    if NAME not in os.environ.get("VLLM_PLUGINS", "").split(","):
        return
    from vllm.platforms import current_platform

    if not (current_platform.is_cuda() or current_platform.is_cpu()):
        raise RuntimeError(
            f"allfold: VLLM_PLUGINS names {NAME}, which serves vLLM's CUDA and CPU platforms,"
            f" but this is {type(current_platform).__name__}"
        )
    platform = type(current_platform)
    kind = "Cuda" if current_platform.is_cuda() else "Cpu"
    communicator = f"{__name__}.communicators.Allfold{kind}Communicator"
    apply_own_defaults = platform.apply_config_platform_defaults

    def apply_defaults(config: Any) -> None:
        apply_own_defaults(config)
        _adapt(config)

    platform.get_device_communicator_cls = staticmethod(lambda: communicator)
    platform.apply_config_platform_defaults = staticmethod(apply_defaults)


def _adapt(config: Any) -> None:
    if config.parallel_config.enable_elastic_ep:
        raise ValueError(
            "allfold: elastic expert parallelism accepts only vLLM's own communicator;"
            f" drop --enable-elastic-ep, or take {NAME} out of VLLM_PLUGINS"
        )
    # This pass would hand the all-reduces of decode to FlashInfer. It is a bool if the user chose.
    passes = config.compilation_config.pass_config
    if not isinstance(passes.fuse_allreduce_rms, bool):
        passes.fuse_allreduce_rms = False
