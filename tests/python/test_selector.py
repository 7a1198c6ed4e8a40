"""The GPU selector, through `allfold plan`. None of this needs a GPU."""

import json

import pytest

from allfold.cli import main

NVLINK = "all_reduce -n 8 --topology nvlink --dtype bfloat16"
SWITCH = f"{NVLINK} --multicast --relaxed"


@pytest.fixture
def plan(capsys):
    def run(arguments):
        assert main(["plan", *arguments.split(), "--json"]) == 0, capsys.readouterr().err
        return json.loads(capsys.readouterr().out)

    return run


@pytest.mark.parametrize(
    ("arguments", "limit", "within", "beyond"),
    [
        (NVLINK, 128 << 10, "one_shot", "two_shot"),
        (NVLINK, 16 << 20, "two_shot", "general"),
        (SWITCH, 64 << 10, "multimem_one_shot", "multimem_two_shot"),
        (SWITCH, 32 << 20, "multimem_two_shot", "general"),
    ],
)
def test_the_crossovers_between_gpus(plan, arguments, limit, within, beyond):
    assert plan(f"{arguments} --size {limit}")["algorithm"] == within
    assert plan(f"{arguments} --size {limit + 128}")["algorithm"] == beyond


@pytest.mark.parametrize("more", ["-n 2", "-n 4", "--dtype float16", "--dtype float32"])
def test_what_nvls_takes(plan, more):
    assert plan(f"{SWITCH} --size 1M {more}")["algorithm"] == "multimem_two_shot"


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (f"{NVLINK} --multicast", "not in relaxed mode"),
        (f"{NVLINK} --relaxed", "no working multicast"),
        (f"{SWITCH} --op max", "not sum"),
        (f"{SWITCH} --op avg", "not sum"),
        (f"{SWITCH} --dtype int64", "the type is not"),
        (f"{SWITCH} --dtype float8_e4m3", "the type is not"),
        (f"{SWITCH} -n 3", "not 2, 4 or 8"),
        (f"{SWITCH} --size 49168", "no multiple of 16 bytes"),
    ],
)
def test_what_it_does_not_keeps_the_exact_kernels(plan, arguments, reason):
    answer = plan(f"--size 48K {arguments}")
    assert answer["algorithm"] == "one_shot"
    assert reason in answer["reason"]
    assert plan(f"--size 48K {arguments} --algorithm multimem_two_shot") == answer


@pytest.mark.parametrize("where", ["--topology threads", "--topology mps", "--hosts 2"])
def test_forced_multimem_yields_and_says_so(plan, where):
    answer = plan(f"-n 4 --relaxed --algorithm multimem_one_shot {where}")
    assert answer["algorithm"] == plan(f"-n 4 {where}")["algorithm"]
    assert "multimem" in answer["reason"]


def test_forced_multimem_serves_any_size(plan):
    answer = plan(f"{SWITCH} --size 1G --algorithm multimem_one_shot")
    assert answer["algorithm"] == "multimem_one_shot"


def test_the_ordinary_choice_follows_where_multimem_ends(plan, tmp_path, monkeypatch):
    (tmp_path / "tuning").write_text(
        "format = 1\n[cuda]\nmultimem_one_shot_up_to = never\nmultimem_two_shot_up_to = 1K\n"
    )
    monkeypatch.setenv("ALLFOLD_TUNING", str(tmp_path / "tuning"))
    chosen = [plan(f"{SWITCH} --size {size}")["algorithm"] for size in ("128", "2K", "1M")]
    assert chosen == ["multimem_two_shot", "one_shot", "two_shot"]


@pytest.mark.parametrize("hosts", ["--hosts 2", "-n 2 --host-of-rank 0,1"])
def test_several_hosts_come_first(plan, hosts):
    assert plan(f"{SWITCH} --size 64K {hosts}")["algorithm"] == "hierarchical"


@pytest.mark.parametrize("dtype", ["float8_e4m3", "float8_e4m3fn", "E4M3"])
def test_names_are_taken_as_the_benchmark_takes_them(plan, dtype):
    answer = plan(f"AllReduce -n 8 --size 1K --dtype {dtype}")
    assert (answer["collective"], answer["dtype"]) == ("all_reduce", "float8_e4m3")


def test_one_host_may_be_spelled_out(plan):
    assert plan(f"{NVLINK} --size 64K --hosts 1") == plan(f"{NVLINK} --size 64K")


@pytest.mark.parametrize(
    ("arguments", "choice"),
    [
        ("threads --size 1K", ("two_shot", "direct")),
        ("threads --size 1K --graph", ("one_shot", "ll")),
        ("threads --size 64M --graph", ("two_shot", "direct")),
        ("threads --size 64M --protocol simple", ("two_shot", "simple")),
        ("threads --size 1K --algorithm general", ("general", "simple")),
        ("mps --size 256K", ("two_shot", "ll")),
        ("mps --size 16M", ("two_shot", "simple")),
        ("mps --size 256M", ("general", "simple")),
        ("mps --size 256M --registered", ("two_shot", "direct")),
        ("mps --size 256K --registered", ("two_shot", "direct")),
        ("mps --size 256M --graph", ("general", "simple")),
        ("mps --size 64K --graph", ("one_shot", "ll")),
        ("time-sliced --size 16M --registered", ("one_shot", "simple")),
        ("nvlink --size 16K", ("one_shot", "ll")),
        ("nvlink --size 64K", ("one_shot", "ll128")),
        ("pcie --size 64K", ("one_shot", "ll")),
        ("nvlink --size 128K --registered", ("one_shot", "simple")),
        ("nvlink --size 1M --registered", ("two_shot", "direct")),
        ("time-sliced --size 1K", ("one_shot", "simple")),
        ("pcie --size 256M --protocol ll", ("two_shot", "ll")),
    ],
)
def test_each_placement(plan, arguments, choice):
    answer = plan(f"-n 4 --topology {arguments}")
    assert (answer["algorithm"], answer["protocol"]) == choice


@pytest.mark.parametrize(
    ("arguments", "kernel"),
    [
        ("-n 4 --topology mps --size 1K", "fixed_rank_ll"),
        ("-n 3 --topology mps --size 1K", "fixed_rank_ll"),
        ("-n 4 --topology nvlink --size 64K", "ll"),
        ("-n 4 --topology mps --size 1K --op max", "generic"),
        ("-n 4 --topology mps --size 16M", "generic"),
        ("-n 4 --topology mps --size 16M --registered", "zero_copy"),
        ("-n 4 --topology time-sliced --size 1K", "generic"),
        ("-n 4 --topology threads --size 1K", "single_launch_reduce"),
        ("-n 4 --topology threads --size 1K --graph", "fixed_rank_ll"),
        ("all_gather -n 4 --topology threads --size 1K", "single_launch_copy"),
    ],
)
def test_the_kernel_is_named(plan, arguments, kernel):
    assert plan(arguments)["kernel"] == kernel


def test_a_tuning_file_moves_each_threshold(plan, tmp_path, monkeypatch):
    (tmp_path / "tuning").write_text(
        "format = 1\n[cuda]\none_shot_up_to = 1K\ntwo_shot_up_to = 2K\nll_up_to = never\n"
        "multimem_one_shot_up_to = 4K\nmultimem_two_shot_up_to = 8K\ndirect_from = never\n"
    )
    monkeypatch.setenv("ALLFOLD_TUNING", str(tmp_path / "tuning"))
    exact = [plan(f"{NVLINK} --size {size}K")["algorithm"] for size in (1, 2, 3)]
    assert exact == ["one_shot", "two_shot", "general"]
    relaxed = [plan(f"{SWITCH} --size {size}K")["algorithm"] for size in (4, 8, 9)]
    assert relaxed == ["multimem_one_shot", "multimem_two_shot", "general"]
    assert plan("-n 4 --topology threads --size 1K")["protocol"] == "simple"


@pytest.mark.parametrize(
    ("lines", "protocols"),
    [
        ("ll_up_to = 1K\nll128_up_to = 2K\nlend_from = 4K", ["ll", "ll128", "simple", "direct"]),
        ("ll_up_to = 1K\none_shot_up_to = 3K", ["ll", "simple", "simple", "ll"]),
        ("lend_from = always", ["direct"] * 4),
        ("lend_from = always\ndirect_from = 3K", ["ll", "ll", "direct", "direct"]),
    ],
)
def test_a_tuning_file_orders_the_protocols(plan, tmp_path, monkeypatch, lines, protocols):
    (tmp_path / "tuning").write_text(f"format = 1\n[cuda]\n{lines}\n")
    monkeypatch.setenv("ALLFOLD_TUNING", str(tmp_path / "tuning"))
    sizes = (1, 2, 3, 4)
    assert [
        plan(f"{NVLINK} --registered --size {size}K")["protocol"] for size in sizes
    ] == protocols


def test_the_variables_count_and_a_flag_wins(plan, monkeypatch):
    monkeypatch.setenv("ALLFOLD_RELAXED", "1")
    assert plan(f"{NVLINK} --multicast --size 1K")["algorithm"] == "multimem_one_shot"
    monkeypatch.setenv("ALLFOLD_ALGORITHM", "general")
    assert plan(f"{NVLINK} --size 1K")["algorithm"] == "general"
    assert plan(f"{NVLINK} --size 1K --algorithm two_shot")["algorithm"] == "two_shot"


def test_the_text_gives_the_reasons(capsys):
    assert main(f"plan {NVLINK} --size 64K".split()) == 0
    assert capsys.readouterr().out.splitlines() == [
        "all_reduce of 64 KiB of bfloat16 on 8 ranks, nvlink: one_shot, simple, hops: 1",
        "  one_shot: within one_shot_up_to (128 KiB)",
        "  simple: a peer's share is beyond ll128_up_to (56 KiB)",
        "  no multimem: the communicator is not in relaxed mode",
        "  kernel generic: the protocol is not ll or ll128",
    ]


def test_a_size_is_not_shown_rounded_to_a_threshold(capsys):
    assert main(f"plan {NVLINK} --size 131076".split()) == 0
    assert capsys.readouterr().out.startswith("all_reduce of 131,076 B")


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("-n 4 --topology mps --protocol direct", "needs all ranks in one process"),
        ("-n 4 --algorithm general --protocol ll", "general has only simple"),
        ("-n 4 --topology pcie --protocol ll128", "joined by NVLink"),
        ("-n 4 --topology pcie --multicast", "--multicast needs --topology nvlink"),
        ("-n 4 --hosts 2 --protocol ll", "several hosts have only simple"),
        ("-n 65", "at most 64 ranks"),
        ("--size 1K", "-n is missing"),
    ],
)
def test_what_cannot_run_is_reported(arguments, complaint, capsys):
    assert main(["plan", *arguments.split()]) == 2
    assert complaint in capsys.readouterr().err
