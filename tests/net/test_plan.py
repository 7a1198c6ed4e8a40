import json

import pytest

from allfold.cli import main


def plan(capsys, *arguments):
    status = main(["plan", *arguments])
    output = capsys.readouterr()
    return status, output.out or output.err


def test_each_host_sends_its_partials_and_its_results_once(capsys):
    _, text = plan(
        capsys, "-n", "128", "--hosts", "16", "--size", "64 MiB", "--dtype", "bfloat16", "--json"
    )
    answer = json.loads(text)
    assert answer["algorithm"] == "hierarchical"
    assert [host["bytes_sent"] for host in answer["hosts"]] == [3 * 2**26 * 15 // 16] * 16
    assert {host["peers"] for host in answer["hosts"]} == {4}


def test_the_steps_of_one_rank(capsys):
    _, text = plan(capsys, "--host-of-rank", "0,0,1,1", "--size", "1K", "--dtype", "float16")
    assert text.splitlines()[-3:] == [
        "    1  receive 1 KiB from rank 1; reduce",
        "    2  send 2 KiB of partials to rank 2; receive 2 KiB of partials from rank 2; reduce",
        "    3  send 1 KiB to rank 1",
    ]


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("-n 4 --hosts 5", "the hosts are 5"),
        ("-n 4 --host-of-rank 0,1", "--host-of-rank has 2"),
        ("-n 4 --hosts 2 --root 4", "--root is 4"),
        ("allreduced -n 4 --hosts 2", "must be one of all_reduce"),
        ("-n 4 --hosts 2 --op bit_and", "float32 has no bit_and"),
    ],
)
def test_a_bad_request_is_named(arguments, complaint, capsys):
    status, text = plan(capsys, *arguments.split())
    assert status == 2
    assert complaint in text
