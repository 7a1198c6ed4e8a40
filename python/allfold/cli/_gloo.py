"""The variables of `allfold run --gloo`."""

import os
import socket
from pathlib import Path

import _allfold_torch

# Those that hold the rank, for `init_process_group` to read.
RANK_VARIABLES = ("RANK", "LOCAL_RANK")


def replacing() -> dict[str, str]:
    """The variables that make a program, and all that it starts, use Allfold for Gloo.

    Either is enough. Gloo knows no transport of this name, so where neither takes effect it fails.
    """
    if os.environ.get("GLOO_DEVICE_TRANSPORT") == "TCP_TLS":
        raise SystemExit(
            "allfold: GLOO_DEVICE_TRANSPORT asks for TLS, but Allfold does not encrypt its traffic"
        )
    startup = str(Path(_allfold_torch.__file__).parent / "startup")
    if os.pathsep in startup:
        raise SystemExit(
            f"allfold: PYTHONPATH cannot hold {startup}, because it has a colon;"
            " install Allfold under another path"
        )
    earlier = os.environ.get("PYTHONPATH")
    return {
        "GLOO_DEVICE_TRANSPORT": _allfold_torch.NAME,
        "PYTHONPATH": f"{startup}{os.pathsep}{earlier}" if earlier else startup,
    }


def rendezvous(size: int) -> dict[str, str]:
    """What the ranks of one host need, beside their rank, to meet through PyTorch's `env://`."""
    return {
        "WORLD_SIZE": str(size),
        "LOCAL_WORLD_SIZE": str(size),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": os.environ.get("MASTER_PORT") or str(_free_port()),
    }


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])
