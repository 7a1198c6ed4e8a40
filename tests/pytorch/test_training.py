"""DDP, FSDP2, tensor parallelism, pipelining and torch.compile on 4 ranks under torchrun."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.timeout(400)
def test_training(device):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=4"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    environment = os.environ | {"TORCHINDUCTOR_COMPILE_THREADS": "1"}
    if device == "cuda":
        command.append("--virtual-local-rank")
        gpu = environment.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
        environment["CUDA_VISIBLE_DEVICES"] = ",".join([gpu] * 4)
    command += [str(Path(__file__).with_name("training.py")), device]
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as job:
        try:
            output, _ = job.communicate(timeout=380)
        finally:
            job.terminate()
    passed = [line.split()[1] for line in output.splitlines() if line.startswith("passed:")]
    assert passed == ["ddp", "fsdp", "tensor_parallel", "pipeline", "compiled"]
    assert job.returncode == 0
