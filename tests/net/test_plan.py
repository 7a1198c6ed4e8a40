import json
from collections import defaultdict

import pytest

from allfold.bench.arguments import COLLECTIVES
from allfold.cli import main


def plan(capsys, *arguments):
    status = main(["plan", *arguments])
    output = capsys.readouterr()
    return status, output.out or output.err


def answer(capsys, arguments):
    status, text = plan(capsys, *arguments.split(), "--json")
    assert status == 0, text
    return json.loads(text)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_each_host_sends_its_partials_and_its_results_once(capsys, device):
    found = answer(capsys, f"-n 128 --hosts 16 --size 64M --dtype bfloat16 --device {device}")
    assert (found["algorithm"], found["rails"]) == ("hierarchical", 8)
    # A chunk that does not divide evenly is padded.
    least = 3 * 2**26 * 15 // 16
    assert all(least <= host["bytes_sent"] <= 1.01 * least for host in found["hosts"])
    assert {host["peers"] for host in found["hosts"]} == {4}
    assert 0 <= found["chunks"] * found["chunk_bytes"] - 2**26 < found["chunk_bytes"]


def test_the_steps_of_one_rank(capsys):
    _, text = plan(capsys, "--host-of-rank", "0,0,1,1", "--size", "1K", "--dtype", "float16")
    assert "cuda over tcp: hierarchical, one_shot" in text
    assert "1 chunk of 1 KiB on 1 lane; 1 rail; 1 connection to each peer" in text
    assert text.splitlines()[-8:] == [
        "    1  hop: meet rank 1",
        "    2  reduce input of ranks 0, 1 to 2 KiB of partials in network buffer",
        "    3  send 2 KiB of partials to rank 2; receive 2 KiB of partials from rank 2",
        "    4  reduce input of ranks 0, 1 to 2 KiB of partials in scratch memory",
        "    5  wait for the transfers",
        "    6  reduce scratch memory and network buffer to 1 KiB in staging memory",
        "    7  hop: meet rank 1",
        "    8  copy 1 KiB from staging memory to output",
    ]


@pytest.mark.parametrize("where", ["--device cpu", "--device cuda", "--network rdma"])
@pytest.mark.parametrize("collective", sorted(set(COLLECTIVES) - {"sendrecv"}))
def test_the_ranks_plans_fit_together(capsys, collective, where):
    request = f"{collective} --host-of-rank 0,1,0,1,0 --size 5M --root 3 {where}"
    messages = {"send": defaultdict(list), "receive": defaultdict(list)}
    for rank in range(5):
        found = answer(capsys, f"{request} --rank {rank}")
        for each in found["operations"]:
            assert all(place["rank"] % 2 == rank % 2 for place in each.get("from", ()))
        for each in (each for step in found["steps"] for each in step["transfers"]):
            ends = (rank, each["rank"]) if each["kind"] == "send" else (each["rank"], rank)
            messages[each["kind"]][ends].append(each["bytes"])
            assert each["host"] != rank % 2
    assert messages["send"] == messages["receive"] != {}
    assert "Rank 0, in the first chunk:\n    1  " in plan(capsys, *request.split())[1]


def test_a_gpu_sends_from_its_network_buffer_on_several_connections_over_tcp(capsys):
    def facts(where):
        found = answer(capsys, f"all_to_all -n 2 --hosts 2 {where}")
        sends = [each for each in found["operations"] if each["kind"] == "send"]
        return {each["place"]["buffer"] for each in sends}, found["connections"] > 1

    assert facts("") == ({"network"}, True)
    assert facts("--network rdma") == ({"network"}, False)
    assert facts("--device cpu")[0] == {"input"}


def test_each_device_has_its_own_threshold(capsys, tmp_path, monkeypatch):
    text = "format = 1\n[hosts]\none_shot_up_to = never\n[cuda_hosts]\none_shot_up_to = 1M\n"
    (tmp_path / "tuning").write_text(text)
    monkeypatch.setenv("ALLFOLD_TUNING", str(tmp_path / "tuning"))
    request = "-n 4 --hosts 2 --size 1M --device"
    chosen = [answer(capsys, f"{request} {device}")["schedule"] for device in ("cpu", "cuda")]
    assert chosen == ["two_shot", "one_shot"]


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("-n 4 --hosts 5", "the hosts are 5"),
        ("-n 4 --host-of-rank 0,1", "--host-of-rank has 2"),
        ("-n 4 --hosts 2 --root 4", "--root is 4"),
        ("-n 4 --device cpu", "--device cpu needs --hosts"),
        ("-n 4 --device cuda:0 --network rdma", "--network rdma needs --hosts"),
        ("-n 130 --hosts 2", "at most 64 ranks"),
        ("allreduced -n 4 --hosts 2", "must be one of all_reduce"),
        ("-n 4 --hosts 2 --op bit_and", "float32 has no bit_and"),
    ],
)
def test_a_bad_request_is_named(arguments, complaint, capsys):
    status, text = plan(capsys, *arguments.split())
    assert status == 2
    assert complaint in text
