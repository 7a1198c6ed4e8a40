"""One rank of a test in check_plugin.py: programs.py PROGRAM FOLDER SIZE RANK."""

import contextlib
import os
import signal
import sys
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from vllm import distributed, plugins
from vllm.config import CompilationConfig, PassConfig, VllmConfig, set_current_vllm_config
from vllm.config import vllm as defaults
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
from vllm.distributed.device_communicators.cuda_communicator import CudaCommunicator
from vllm.platforms import current_platform

from conformance import oracle

PROGRAM, FOLDER = sys.argv[1:3]
SIZE, RANK = map(int, sys.argv[3:])


@contextlib.contextmanager
def model_parallel(stages=1):
    with set_current_vllm_config(VllmConfig()):
        distributed.init_distributed_environment(SIZE, RANK, f"file://{FOLDER}/store", RANK, "gloo")
        distributed.initialize_model_parallel(SIZE // stages, stages)
        yield distributed.get_tp_group()
        distributed.destroy_model_parallel()
        distributed.destroy_distributed_environment()


@contextlib.contextmanager
def served(*calls):
    """The profiler must see these calls of Allfold's back end, and none of Gloo."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        yield
    seen = [e.name for e in profile.events() if e.name.split(":")[0] in ("allfold", "gloo")]
    assert [name for name in seen if "::" not in name] == [f"allfold:{call}" for call in calls]


def draw(*shape):
    """The same on every rank. The exponents vary, so that the order of a sum matters."""
    return (torch.randn(shape) * 2.0 ** torch.randint(-12, 12, shape)).bfloat16()


def exact_sum(tensors):
    arrays = [each.view(torch.int16).numpy().view(oracle.DTYPES["bfloat16"]) for each in tensors]
    return torch.from_numpy(oracle.reduce(arrays, "sum").view(np.int16)).view(torch.bfloat16)


def assert_same_bits(actual, expected):
    assert torch.equal(actual.view(torch.int16), expected.view(torch.int16))


def check_collectives(group):
    size, rank = group.world_size, group.rank_in_group
    inputs = draw(size, 6 * size, 96 * size)
    own, total = inputs[rank].clone(), exact_sum(inputs)
    with served("all_reduce", "all_reduce"):
        assert_same_bits(distributed.tensor_model_parallel_all_reduce(own), total)
        assert_same_bits(torch.ops.vllm.all_reduce(own, group.unique_name), total)
    assert_same_bits(own, inputs[rank])
    sizes = {2: [5, 7], 3: [10, 0, 8]}[size]
    for dim in (0, -1):
        with served("all_gather", "reduce_scatter", "gather"):
            whole = torch.cat(list(inputs), dim)
            assert_same_bits(distributed.tensor_model_parallel_all_gather(own, dim), whole)
            piece = distributed.tensor_model_parallel_reduce_scatter(own, dim)
            assert_same_bits(piece, total.chunk(size, dim)[rank])
            gathered = distributed.tensor_model_parallel_gather(own, 1, dim)
            if rank == 1:
                assert_same_bits(gathered, whole)
    with served("reduce_scatter", "all_gather", "all_to_all"):
        piece = group.reduce_scatterv(own, 0, sizes)
        assert_same_bits(piece, total.split(sizes)[rank])
        assert_same_bits(group.all_gatherv([piece], 0, sizes)[0], total)
        exchanged = group.device_communicator.all_to_all_single(own)
        assert_same_bits(exchanged, inputs.chunk(size, 1)[rank].flatten(0, 1))


def inert():
    with model_parallel() as group:
        assert type(group.device_communicator) is CpuCommunicator
        assert distributed.tensor_model_parallel_all_reduce(torch.ones(1)).item() == SIZE
    assert ("_allfold_vllm" in sys.modules) == ("VLLM_PLUGINS" not in os.environ)
    assert "allfold" not in sys.modules


def configuration():
    # This is the default where FlashInfer can run.
    for level in defaults.OPTIMIZATION_LEVEL_TO_CONFIG.values():
        level["compilation_config"]["pass_config"]["fuse_allreduce_rms"] = True
    assert VllmConfig().compilation_config.pass_config.fuse_allreduce_rms is False
    chosen = CompilationConfig(pass_config=PassConfig(fuse_allreduce_rms=True))
    config = VllmConfig(compilation_config=chosen)
    assert config.compilation_config.pass_config.fuse_allreduce_rms is True
    config.parallel_config.enable_elastic_ep = True
    with pytest.raises(ValueError, match="drop --enable-elastic-ep"):
        current_platform.apply_config_platform_defaults(config)


def collectives():
    with model_parallel() as group:
        check_collectives(group)
        x = draw(SIZE, 4, 64)
        compiled = torch.compile(distributed.tensor_model_parallel_all_reduce, fullgraph=True)
        assert_same_bits(compiled(x[RANK]), exact_sum(x))


def cuda_communicator():
    """The class of the CUDA platform, with CPU tensors, without NCCL and with mock streams."""
    import _allfold_vllm

    with mock.patch.object(type(current_platform), "is_cuda", lambda _: True):
        _allfold_vllm.register()
    with model_parallel() as group:
        communicator = group.device_communicator
        assert isinstance(communicator, CudaCommunicator)
        assert (communicator.ca_comm, communicator.fi_ar_comm) == (None, None)
        assert communicator.custom_all_gather(torch.ones(1)) is None
        streams = dict.fromkeys(("Stream", "current_stream", "stream"), mock.DEFAULT)
        with mock.patch.multiple(torch.cuda, **streams), group.graph_capture():
            check_collectives(group)


def layers():
    from vllm.model_executor.layers.linear import ColumnParallelLinear, RowParallelLinear
    from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

    from allfold.torch import all_reduce_rms_norm

    def loaded(layer, weight):
        layer.weight.weight_loader(layer.weight, weight)
        layer.quant_method.process_weights_after_loading(layer)
        return layer

    with model_parallel() as group, torch.no_grad():
        table, up, down = draw(192, 64), draw(96, 64), draw(64, 96)
        options = {"params_dtype": torch.bfloat16}
        embedding = loaded(VocabParallelEmbedding(192, 64, **options), table)
        options |= {"bias": False, "return_bias": False}
        column = loaded(ColumnParallelLinear(64, 96, gather_output=True, **options), up)
        row = loaded(RowParallelLinear(96, 64, input_is_parallel=False, **options), down)
        tokens = torch.tensor([0, 70, 191])
        embedding(tokens)
        with served("all_reduce", "all_gather", "all_reduce"):
            hidden = column(embedding(tokens))
            result = row(hidden)
        linear = torch.nn.functional.linear
        assert_same_bits(hidden, torch.cat([linear(table[tokens], w) for w in up.chunk(SIZE)], 1))
        pieces = zip(hidden.chunk(SIZE, 1), down.chunk(SIZE, 1), strict=True)
        total = exact_sum([linear(x.contiguous(), w.contiguous()) for x, w in pieces])
        assert_same_bits(result, total)

        row.reduce_results = False
        residual = torch.zeros_like(total)
        own_group = group.device_communicator.device_group
        all_reduce_rms_norm(row(hidden), table[0], residual=residual, group=own_group)
        assert_same_bits(residual, total)


def pipeline():
    with model_parallel(stages=2) as group:
        check_collectives(group)
        stages = distributed.get_pp_group()
        assert type(stages.device_communicator) is CpuCommunicator
        assert stages.all_reduce(torch.tensor([RANK])).item() == sum(stages.ranks)


def death():
    with model_parallel() as group:
        group.barrier()
        if RANK == 2:
            os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(dist.DistBackendError, match="rank 2 died"):
            distributed.tensor_model_parallel_all_reduce(torch.ones(8))


torch.manual_seed(0)
plugins.load_general_plugins()
globals()[PROGRAM]()
