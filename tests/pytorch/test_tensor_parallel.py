"""`allfold.torch.tensor_parallel`: the same bits on any number of ranks. It downloads nothing."""

import copy
import functools
import importlib.util
import os
import re
import sys
import tempfile
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

from allfold.torch.tensor_parallel import (
    ColumnParallelLinear,
    RowParallelLinear,
    clip_grad_norm_,
    full_gradients,
    full_state_dict,
    parallelize,
)
from python.harness import finish
from pytorch.ranks import on_ranks
from pytorch.test_failures import fails

needs_transformers = pytest.mark.skipif(
    not importlib.util.find_spec("transformers"), reason="no transformers"
)
EXAMPLE = str(Path(__file__).parents[2] / "examples" / "tensor_parallel.py")
#: No width is a multiple of a SIMD register, and most do not divide into 8 parts.
SMALL = {"vocab_size": 101, "hidden_size": 90, "intermediate_size": 203, "num_hidden_layers": 2}
#: The kind, the query heads, the key and value heads, and other settings.
MODELS = {
    "llama": ("llama", 32, 8, {"head_dim": 16}),
    "biases": ("llama", 10, 10, {"head_dim": 6, "attention_bias": True, "mlp_bias": True}),
    "smollm2": ("llama", 9, 3, {"head_dim": 10, "tie_word_embeddings": True}),
    "qwen2.5": (
        "qwen2",
        14,
        2,
        {"head_dim": 8, "use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1},
    ),
    "qwen3": ("qwen3", 16, 8, {"head_dim": 8}),
    "qwen3, shared keys": ("qwen3", 12, 4, {"head_dim": 8}),
}


def random_model(name, device, dtype=torch.float32, **changes):
    from transformers import AutoConfig, AutoModelForCausalLM

    kind, heads, key_heads, settings = MODELS[name]
    settings = SMALL | {"num_attention_heads": heads, "num_key_value_heads": key_heads} | settings
    if kind == "llama":
        settings["hidden_size"] += -settings["hidden_size"] % heads
    config = AutoConfig.for_model(kind, eos_token_id=None, **settings | changes)
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():
        # Biases start as zeros and norms as ones, which would hide mistakes.
        parameter.data += torch.randn(parameter.shape) / 16
    return model.to(device, dtype)


def random_batch(device, rows=2, length=11, padding=0):
    tokens = torch.randint(1, 101, (rows, length), generator=torch.Generator().manual_seed(1))
    # Kernels disagree on what a position gives that may attend to nothing, so the first one stays.
    tokens[0, 1 : 1 + padding] = 0
    return {"input_ids": tokens.to(device), "attention_mask": (tokens != 0).long().to(device)}


def logits_and_gradients(model, batch):
    output = model(**batch, labels=batch["input_ids"])
    output.loss.backward()
    return {"logits": output.logits.detach().cpu()} | full_gradients(model)


def digest(tensors):
    return {
        name: each.detach().cpu().flatten().view(torch.uint8).numpy().tobytes()
        for name, each in tensors.items()
    }


def differing(first, second):
    first, second = digest(first), digest(second)
    assert first.keys() == second.keys()
    return [name for name in first if first[name] != second[name]]


@functools.cache
def own_groups():
    """This rank's groups, alone first. Those of one size run at the same time."""
    # Under MPS, the waiting kernels of several groups would otherwise fill the GPU.
    os.environ["ALLFOLD_GPU_BLOCKS"] = "2"
    ranks = list(range(dist.get_world_size()))
    return [
        dist.new_subgroups_by_enumeration([ranks[at : at + size] for at in ranks[::size]])[0]
        for size in (1, 2, 3, 4, 8)
        if size <= len(ranks)
    ]


def on_any_ranks(compute):
    """What `compute(group)` returns, which must be the same bits in every group."""
    alone, *groups = own_groups()
    expected = compute(alone)
    for group in groups:
        assert not differing(compute(group), expected), f"on {group.size()} ranks"
    return expected


def check_model(name, device, dtype, batch):
    model = random_model(name, device, dtype)
    results = on_any_ranks(
        lambda group: logits_and_gradients(parallelize(copy.deepcopy(model), 8, group), batch)
    )
    uncut = logits_and_gradients(model.float(), batch)
    assert results.keys() == uncut.keys()
    tolerance = 1e-4 if dtype == torch.float32 else 0.1
    for key, expected in uncut.items():
        # Softmax ignores what all keys have in common, so this gradient is mostly rounding.
        if not key.endswith("k_proj.bias"):
            assert (results[key] - expected).norm() <= tolerance * expected.norm(), (name, key)


def check_the_ordinary_way_differs(device, dtype):
    model, batch = random_model("llama", device, dtype), random_batch(device)
    alone, *others = (
        logits_and_gradients(parallelize(copy.deepcopy(model), group.size(), group), batch)
        for group in own_groups()
    )
    for results in others:
        assert {"logits", "lm_head.weight"} <= set(differing(results, alone))


@needs_transformers
@on_ranks(8)
def test_logits_and_gradients_on_1_2_3_4_and_8_ranks(rank, device):
    for dtype in (torch.float32, torch.bfloat16):
        check_the_ordinary_way_differs(device, dtype)
        check_model("llama", device, dtype, random_batch(device))
        check_model("llama", device, dtype, random_batch(device, rows=1, length=3))
        for name in list(MODELS)[1:]:
            check_model(name, device, dtype, random_batch(device, padding=3 * (name != "qwen3")))


def check_generation(name, device, **settings):
    model, batch = random_model(name, device).eval(), random_batch(device, padding=2)
    settings |= {"max_new_tokens": 4, "return_dict_in_generate": True, "output_logits": True}

    def generate(model, **more):
        torch.manual_seed(2)
        output = model.generate(**batch, **settings, **more, pad_token_id=0)
        return {"tokens": output.sequences, "logits": torch.stack(output.logits)}

    results = on_any_ranks(lambda group: generate(parallelize(copy.deepcopy(model), 8, group)))
    torch.testing.assert_close(results, generate(model, disable_compile=True), rtol=0, atol=1e-4)


def check_training(name, device):
    """With clipping, autocast and recomputed activations."""
    whole, batch = random_model(name, device), random_batch(device)

    def train(group):
        model = parallelize(copy.deepcopy(whole), 8, group).train()
        model.gradient_checkpointing_enable()
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(2):
            optimizer.zero_grad()
            with torch.autocast(device, torch.bfloat16):
                loss = model(**batch, labels=batch["input_ids"], use_cache=False).loss
            loss.backward()
            assert clip_grad_norm_(model, 0.5) > 0.5
            optimizer.step()
        clipped = torch.cat([each.flatten() for each in full_gradients(model).values()])
        assert float(clipped.norm()) == pytest.approx(0.5, rel=1e-3)
        return full_state_dict(model)

    trained = on_any_ranks(train)
    assert len(differing(trained, whole.state_dict())) == len(trained)


def check_saving(name, device):
    whole = random_model(name, device)
    model = copy.deepcopy(parallelize(copy.deepcopy(whole)))
    assert sum(map(torch.numel, model.parameters())) < sum(map(torch.numel, whole.parameters()))
    assert full_gradients(model) == {}
    with tempfile.TemporaryDirectory() as folder:
        state = full_state_dict(model)
        assert not differing(state, whole.state_dict())
        if dist.get_rank() == 0:
            model.save_pretrained(folder, state_dict=state)
            loaded = type(whole).from_pretrained(folder)
            assert not differing(loaded.state_dict(), whole.state_dict())


def check_refusals(device):
    from transformers import DynamicCache

    model, batch = random_model("llama", device, attention_dropout=0.1), random_batch(device)
    with torch.no_grad():
        whole_cache = DynamicCache()
        model(**batch, past_key_values=whole_cache)
    for parts, pattern in [(2, "the number of ranks, 3"), (33, "only 32 attention"), (8.0, "8.0")]:
        with pytest.raises(ValueError, match=pattern):
            parallelize(model, parts)
    with pytest.raises(TypeError, match="Linear has no decoder layers"):
        parallelize(model.lm_head)
    with pytest.raises(ValueError, match="activation 'prelu' has parameters"):
        parallelize(random_model("llama", device, hidden_act="prelu"))
    frozen = model.model.layers[1].mlp.up_proj.requires_grad_(False)
    with pytest.raises(ValueError, match=r"gate_proj, up_proj share one product.*requires_grad"):
        parallelize(model)
    frozen.requires_grad_(True)
    parallelize(model)
    with pytest.raises(ValueError, match="parallelized already"):
        parallelize(model)
    with pytest.raises(ValueError, match=r"attention_dropout is 0\.1"):
        model.train()(**batch)
    with pytest.raises(ValueError, match="the cache has 8 key and value heads"):
        model.eval()(batch["input_ids"], past_key_values=whole_cache)
    with pytest.raises(TypeError, match="PagedCache cannot hold"):
        model(**batch, pages=type("PagedCache", (), {"update": None})())
    twins = nn.ModuleList(ColumnParallelLinear({"a": nn.Linear(8, 8)}, 8) for _ in range(2))
    with pytest.raises(ValueError, match=r"two tensors are named 'a\.weight'"):
        full_state_dict(twins)
    with pytest.raises(RuntimeError, match=r"cannot run under torch\.compile"):
        torch.compile(model.model.layers[0].mlp, backend="eager")(model.lm_head.weight)
    model.set_attn_implementation("eager")
    with pytest.raises(ValueError, match="attention is 'eager'"):
        model(**batch)


@needs_transformers
@on_ranks(3)
def test_generation_training_saving_and_refusals(rank, device):
    """They share one test because every rank takes seconds to import transformers."""
    check_generation("llama", device, num_beams=2)
    check_generation("smollm2", device, do_sample=True)
    check_generation("qwen2.5", device)
    for name in ("qwen3", "biases", "qwen2.5"):
        check_generation(name, device, cache_implementation="static")
    for name in ("biases", "qwen3, shared keys"):
        check_training(name, device)
    for name in ("biases", "smollm2"):
        check_saving(name, device)
    check_refusals(device)


@on_ranks(4)
def test_the_layers_in_a_model_of_ones_own(rank, device):
    torch.manual_seed(0)
    whole = nn.ModuleDict({"up": nn.Linear(37, 210), "down": nn.Linear(210, 19)}).to(device)
    input = torch.randn(37, 5, device=device).T.requires_grad_()

    def results_of(model, output):
        input.grad = None
        output.square().sum().backward()
        return {"output": output.cpu(), "input": input.grad.cpu()} | full_gradients(model)

    def compute(parts, group):
        up = ColumnParallelLinear(whole.up, parts, group)
        down = RowParallelLinear(copy.deepcopy(whole.down), parts, group)
        output = down([nn.functional.silu(part) for part in up(input)])
        return results_of(nn.ModuleDict({"up": up, "down": down}), output)

    uncut = copy.deepcopy(whole)
    expected = results_of(uncut, uncut.down(nn.functional.silu(uncut.up(input))))
    for parts in (8, [1, 2, 3, 4, 4]):
        torch.testing.assert_close(on_any_ranks(functools.partial(compute, parts)), expected)
    assert not differing(full_state_dict(RowParallelLinear(whole.down)), whole.down.state_dict())


@on_ranks(2)
def test_the_layers_refuse_what_would_change_the_bits(rank):
    layer, input = nn.Linear(4, 12), torch.ones(4)
    for parts, pattern in [
        (13, "12 features cannot be cut into 13 parts"),
        ([2, 3], r"proportions \[2, 3\]"),
        ([4, 0], r"proportions \[4, 0\]"),
        (1, "parts is 1, but must be an integer from the number of ranks, 2"),
    ]:
        with pytest.raises(ValueError, match=pattern):
            ColumnParallelLinear(layer, parts)
    with pytest.raises(TypeError, match="the layer is a Conv1d"):
        RowParallelLinear(nn.Conv1d(8, 8, 1))
    with pytest.raises(ValueError, match="threads is 0"):
        ColumnParallelLinear(layer, threads=0)
    with pytest.raises(RuntimeError, match=r"uses 1 threads.*torch\.set_num_threads\(2\)"):
        ColumnParallelLinear(layer, threads=2)(input)
    with pytest.raises(ValueError, match=r"one tensor, but must be a list .* 2 parts"):
        RowParallelLinear(layer, 4)(input)
    with pytest.raises(ValueError, match="max_norm is -1"):
        clip_grad_norm_(layer, -1)
    parts = [4, 2][rank]
    with fails("rank 0 passed all_reduce.*rank 1 passed all_reduce"):
        RowParallelLinear(layer, parts)(input.chunk(parts)[: parts // 2])


@pytest.mark.gpu
@needs_transformers
@on_ranks(4)
def test_long_sequences_and_graphs_on_a_gpu(rank):
    """Attention's kernels split long sequences among blocks, by the number of heads."""
    for name, dtype in [("qwen3", torch.bfloat16), ("smollm2", torch.float32)]:
        whole = random_model(name, "cuda", dtype, head_dim=64, max_position_embeddings=4096)

        def train(group, padding, whole=whole):
            batch = random_batch("cuda", length=1500, padding=padding)
            return logits_and_gradients(parallelize(copy.deepcopy(whole), 8, group), batch)

        @torch.no_grad()
        def decode(group, whole=whole):
            model = parallelize(copy.deepcopy(whole), 8, group).eval()
            tokens = random_batch("cuda", length=3000)["input_ids"]
            cache = model(tokens[:, :-1]).past_key_values
            for_graph, last = copy.deepcopy(cache), tokens[:, -1:]
            # The graph reads these, and the cache replaces them.
            past = [(layer.keys, layer.values) for layer in for_graph.layers]
            eager = model(last, past_key_values=cache).logits
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, capture_error_mode="thread_local"):
                captured = model(last, past_key_values=for_graph).logits
            replays = []
            for _ in range(2):
                graph.replay()
                replays.append(captured.clone())
            assert torch.equal(*replays)
            torch.testing.assert_close(captured, eager, rtol=0.05, atol=0.05)
            del past
            return {"eager": eager, "captured": captured}

        for padding in (0, 7):
            on_any_ranks(functools.partial(train, padding=padding))
        on_any_ranks(decode)
    check_that_decode_repeats()
    assert not torch.are_deterministic_algorithms_enabled()
    assert torch.backends.cuda.cudnn_sdp_enabled()


@torch.no_grad()
def check_that_decode_repeats():
    """At this shape, the result of cuDNN's attention on Hopper changes between runs."""
    whole = random_model("llama", "cuda", torch.bfloat16, head_dim=128)
    model = parallelize(whole, 8).eval()
    tokens = random_batch("cuda", rows=32, length=1024)["input_ids"]
    cache = model(tokens[:, :-1]).past_key_values
    first, *others = (
        model(tokens[:, -1:], past_key_values=copy.deepcopy(cache)).logits for _ in range(8)
    )
    assert all(torch.equal(first, other) for other in others)


@needs_transformers
def test_the_example():
    launcher = [sys.executable, "-m", "torch.distributed.run", "--rdzv-backend=c10d"]
    launcher += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    printed = []
    for ranks in (1, 2):
        run = finish([*launcher, f"--nproc-per-node={ranks}", EXAMPLE], timeout=110)
        assert run.returncode == 0, run.stderr
        printed.append(re.findall(r"\b[0-9a-f]{16}\b", run.stdout))
    assert [a == b for a, b in zip(*printed, strict=True)] == [True, True, False, False]
