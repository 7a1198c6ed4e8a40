"""`allfold bench` and `allfold tune` on several hosts."""

import json
import os
import subprocess
import sys

from net.network import finish

ALLFOLD = [sys.executable, "-m", "allfold"]


def run_job(network, layout, *arguments, **variables):
    """What rank 0 prints."""
    job = {
        "MASTER_ADDR": network.address(0),
        "MASTER_PORT": "29500",
        "WORLD_SIZE": str(len(layout)),
    }
    ranks = [
        network.start(
            host,
            [*ALLFOLD, *arguments, "--rounds", "1"],
            RANK=str(rank),
            LOCAL_RANK=str(layout[:rank].count(host)),
            LOCAL_WORLD_SIZE=str(layout.count(host)),
            **job,
            **variables,
        )
        for rank, host in enumerate(layout)
    ]
    first, *others = finish(ranks)
    assert not any(others)
    return "\n".join(first)


def test_each_rank_sends_to_the_next_host(namespaces):
    layout = [0, 1, 0, 2, 2]
    text = run_job(
        namespaces(3),
        layout,
        "bench",
        "sendrecv",
        "-b1K",
        "-e1K",
        "--json",
        ALLFOLD_SECRET="sesame",
    )
    report = json.loads(text)
    assert report["passed"]
    assert report["settings"]["hosts"] == layout
    assert report["results"][0]["call"]["pairs"] == [[0, 1], [1, 3], [2, 4], [3, 0], [4, 2]]
    assert "sesame" not in text


def test_tuning_moves_the_threshold_between_hosts(namespaces, tmp_path):
    network, file = namespaces(2), tmp_path / "tuning"
    assert "[cpu_hosts, 2 ranks]" in run_job(network, [0, 1], "tune", "-o", file)
    file.write_text(file.read_text() + "one_shot_up_to = 1K\n")
    text = run_job(
        network,
        [0, 1],
        "bench",
        "-b1K",
        "-e2K",
        "--placement=out",
        "--json",
        ALLFOLD_TUNING=str(file),
    )
    ran = [result["allfold"]["algorithm"] for result in json.loads(text)["results"]]
    assert ran == ["one_shot", "two_shot"]

    command = [*ALLFOLD, "plan", "-n2", "--hosts=2", "--device=cpu", "--size=2K", "--json"]
    planned = subprocess.check_output(command, env=os.environ | {"ALLFOLD_TUNING": str(file)})
    assert json.loads(planned)["schedule"] == "two_shot"
