"""What people type is understood, or refused by name."""

import re

import pytest
from running import bench, report

from allfold.bench import pairs
from allfold.bench.hosts import format_layout, parse_layout
from allfold.bench.sizes import format_size, parse_size, sweep


@pytest.mark.parametrize(
    "text",
    [
        *("65536", "65536B", "65,536", "65 536 bytes", "65_536", "65536.0", "6.5536e4"),
        *("64K", "64k", "64KB", "64 KiB", "64Ki", " 64 kb\r\n", "64\xa0KiB", "64 kilobytes"),
        *("0.0625M", ".0625 MiB", "\uff16\uff14K"),
    ],
)
def test_spellings_of_a_size(text):
    assert parse_size(text) == 65536


@pytest.mark.parametrize("text", ["", "K", "-1K", "0", "1.024", "1,5M", "1,500M", "64X", "1e99"])
def test_what_is_not_a_size(text):
    with pytest.raises(ValueError, match=re.escape(repr(text))):
        parse_size(text)


def test_sweeps():
    assert format_size(parse_size("1.5m")) == "1.5 MiB"
    assert sweep(8, 100, 4, None) == [8, 32]
    assert sweep(8, 32, 2, 12) == [8, 20, 32]
    assert sweep(1, 4, 1.1, None) == [1, 2, 3, 4]


@pytest.mark.parametrize("text", ["0,1,2,3", "0, 1, 2, 3,", "0 1 2 3", "0,1;2,3", "[(0,1),(2,3)]"])
def test_spellings_of_pairs(text):
    assert pairs.explicit(pairs.parse_numbers(text), 4) == [(0, 1), (2, 3)]


def test_patterns():
    assert pairs.neighbours(5) == [(0, 1), (1, 0), (2, 3), (3, 2), (4, 4)]
    assert pairs.across_hosts([2], 5) == [(0, 2), (1, 3), (2, 4), (3, 1), (4, 0)]
    assert pairs.across_hosts([3, 1, 2], 6) == [(0, 3), (1, 5), (2, 2), (3, 4), (4, 0), (5, 1)]
    assert pairs.to_next_host([0, 1, 0, 1]) == [(0, 1), (1, 0), (2, 3), (3, 2)]


def test_layouts_of_hosts():
    assert (
        parse_layout("2x3") == parse_layout(" 2 × 3") == parse_layout("3,3") == [0, 0, 0, 1, 1, 1]
    )
    assert parse_layout("3+1") == [0, 0, 0, 1]
    assert (format_layout([0, 1, 0, 1]), format_layout([0, 0, 1])) == ("2 x 2", "2 + 1")


def test_the_names_of_nccl_tests():
    document = report("AllReduce -d half,f8e4m3 -o mulsum -b 8 -e 8 --warmup_iters 0 -G 0 -c 1")
    calls = {(each["call"]["dtype"], each["call"]["op"]) for each in document["results"]}
    assert calls == {("float16", "premul_sum"), ("float8_e4m3", "premul_sum")}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("all_reduse", "'all_reduse' is not one of all_reduce"),
        ("-d float128", "--datatype: 'float128'"),
        ("-o bit_and", "bit_and is not defined on float32"),
        ("reduce -r 2", "--root: there is no rank 2"),
        ("-b 2M -e 1M", "-b 2 MiB is larger than -e 1 MiB"),
        ("all_gather -n 4 -e 8", "at least 16 bytes"),
        ("-i 8", "more than 4096 sizes"),
        ("sendrecv --pairs 0,1,0", "--pairs has an odd length"),
        ("sendrecv --pairs 0,2", "--pairs: rank 2 is out of range"),
        ("sendrecv --pairs 0,one", "--pairs: 'one'"),
        ("sendrecv -n 4 --ranks-per-host 2,1", "adds up to 3 ranks, not 4"),
        ("all_reduce --matrix", "are for sendrecv"),
        ("-b 100T", r"439804651110400 bytes .* are needed and \d+ bytes .* are free"),
        ("--against nccl", "NCCL needs --device cuda"),
        ("--against nccl-tuned --device cuda", "differs from nccl only across hosts"),
        ("--simulate-hosts 2", "'2' is not a layout"),
        ("--simulate-hosts 1x4", "'1x4' is not at least 2 hosts"),
        ("--simulate-hosts 2+0", "with a rank on each"),
        ("--simulate-hosts 99999x99999", "is more than"),
        ("--simulate-hosts 2x2 -n 3", "-n is 3, but --simulate-hosts has 4 ranks"),
        ("--simulate-hosts 2x2 --threads", "needs ranks as processes"),
        ("--against rccl", "'rccl' is not mpi"),
        ("--against ucc -n 1", "ucc needs 2 ranks or more"),
        ("--against mpi=true", "is not the launcher of Open MPI, Intel MPI or MPICH"),
        ("--against mpi=/no/such/mpi", "/no/such/mpi does not exist"),
        ("--device cuda:99", "--device: .*(no GPU 99|without CUDA)"),
        ("-G", "graphs need --device cuda"),
        ("--json /no/such/folder/report.json", "--json: cannot write"),
    ],
)
def test_refusals(arguments, message):
    done = bench(arguments)
    assert (done.returncode, done.stdout) == (2, "")
    assert len(re.findall(message, done.stderr)) == 1, done.stderr
