import re
import subprocess
import sys

import pytest
from running import report

from allfold.bench import crossovers, tune

KIB = 1024


def run_tune(*arguments, cwd, launcher=()):
    command = [*launcher, sys.executable, "-m", "allfold", "tune", "--rounds", "1", *arguments]
    return subprocess.run(
        command, cwd=cwd, capture_output=True, text=True, timeout=100, check=False
    )


def times_of(medium, costs):
    """Each choice costs a latency and a time for each byte; the library's own is the fastest."""
    times = {}
    for size in medium.sizes():
        each = {choice: start + size * slope for choice, (start, slope) in costs.items()}
        times[size] = {choice: time / min(each.values()) for choice, time in each.items()}
    return times


ON_A_CPU = {
    "one_shot/ll": (0, 8),
    "one_shot/simple": (4.5 * KIB, 4),  # Overtakes ll at 1.125 KiB,
    "two_shot/simple": (22.5 * KIB, 2),  # this that at 9 KiB,
    "two_shot/direct": (92.5 * KIB, 1),  # and this that at 70 KiB.
    "one_shot/direct": (80 * KIB, 3),
}


def test_the_crossovers_are_found():
    fit = crossovers.fit(times_of(crossovers.CPU, ON_A_CPU), crossovers.CPU, 4, False)
    assert fit.thresholds == {"one_shot_up_to": 8 * KIB, "ll_up_to": KIB, "direct_from": 96 * KIB}
    assert fit.gain == pytest.approx(1)


def test_one_stray_measurement_moves_nothing():
    times = times_of(crossovers.CPU, ON_A_CPU)
    times[32 * KIB]["two_shot/simple"] *= 1.9
    assert crossovers.fit(times, crossovers.CPU, 4, False).thresholds["one_shot_up_to"] == 8 * KIB


def test_what_never_wins_is_turned_off_for_the_sizes_measured():
    losing = {"one_shot/ll": (1e9, 9), "one_shot/direct": (1e9, 9), "two_shot/direct": (1e9, 9)}
    fit = crossovers.fit(times_of(crossovers.CPU, ON_A_CPU | losing), crossovers.CPU, 4, False)
    assert (fit.thresholds["ll_up_to"], fit.thresholds["direct_from"]) == (0, 1024 * KIB)
    lines = list(tune.section(crossovers.CPU, 4, fit))
    assert lines[1:] == ["one_shot_up_to = 8 KiB", "ll_up_to = never", "direct_from = 1 MiB"]


def test_on_a_gpu_packets_carry_the_slices_of_longer_calls():
    costs = {
        "one_shot/ll": (0, 8),
        "one_shot/simple": (400 * KIB, 4),  # Overtakes ll at 100 KiB.
        "two_shot/ll": (100 * KIB, 4),  # Overtakes one_shot at 25 KiB.
        "two_shot/simple": (900 * KIB, 2),
    }
    fit = crossovers.fit(times_of(crossovers.CUDA, costs), crossovers.CUDA, 4, False)
    assert fit.thresholds == {"one_shot_up_to": 24 * KIB, "ll_up_to": 96 * KIB}


def test_on_a_gpu_each_tier_starts_where_it_overtakes():
    costs = {
        "one_shot/ll": (0, 8),
        "one_shot/ll128": (20 * KIB, 6),  # Overtakes ll at 10 KiB,
        "one_shot/simple": (420 * KIB, 4),  # and this that at 200 KiB.
        "two_shot/ll": (1e9, 4),
        "two_shot/ll128": (1e9, 3),
        "two_shot/simple": (2620 * KIB, 2),  # Overtakes one_shot at 1100 KiB,
        "general/simple": (7620 * KIB, 1),  # and this that at 5000 KiB.
        crossovers.ZERO_COPY: (17620 * KIB, 0.5),  # Overtakes general at 20,000 KiB.
    }
    fit = crossovers.fit(times_of(crossovers.CUDA, costs), crossovers.CUDA, 4, False)
    assert {name: size // KIB for name, size in fit.thresholds.items()} == {
        "ll_up_to": 8,
        "ll128_up_to": 192,
        "one_shot_up_to": 1024,
        "two_shot_up_to": 4096,
        "lend_from": 24 * 1024,
    }
    assert fit.gain == pytest.approx(1)


def test_a_gpu_that_never_gains_from_two_hops_keeps_to_one():
    costs = {choice: (KIB, 1 + choice.startswith("two")) for choice in crossovers.CUDA.choices}
    fit = crossovers.fit(times_of(crossovers.CUDA, costs), crossovers.CUDA, 4, False)
    assert "one_shot_up_to = always" in tune.section(crossovers.CUDA, 4, fit)


@pytest.mark.parametrize("medium", [crossovers.CUDA, crossovers.CPU])
def test_defaults_that_are_faster_are_kept(medium):
    lines = tune.section(medium, 4, crossovers.Fit({"ll_up_to": KIB}, gain=0.9))
    assert list(lines)[1:] == ["# ll_up_to = 1 KiB"]


def test_the_library_follows_the_file_and_its_edits(tmp_path, device):
    run = run_tune("-n", "3", "--device", device, cwd=tmp_path)
    assert run.returncode == 0, run.stderr
    file = tmp_path / "allfold.tuning"
    text = file.read_text()
    assert text in run.stdout
    assert re.search(rf"^format = 1\n\n\[{device[:4]}, 3 ranks\]", text, re.MULTILINE)

    edited = re.sub("(# )?one_shot_up_to = .*", "One_Shot_Up_To = 300k # mine", text)
    edited = re.sub("(two_shot_up_to|lend_from) = .*", r"\1 = default", edited)
    file.write_text(edited, encoding="utf-8-sig", newline="\r\n")
    bench = f"-n 3 --device {device} -b 300K -e 301K -i 1K --placement out"
    results = report(bench, ALLFOLD_TUNING=str(file))["results"]
    assert [each["allfold"]["algorithm"] for each in results] == ["one_shot", "two_shot"]


def test_across_hosts_a_file_tunes_only_its_own_device(tmp_path, device):
    place = f"--simulate-hosts 2x1 --device {device}"
    run = run_tune(*place.split(), cwd=tmp_path)
    assert run.returncode == 0, run.stderr
    file = tmp_path / "allfold.tuning"
    section = rf"\n\[{device}_hosts, 2 ranks\].*\n(# )?one_shot_up_to = .*\n$"
    assert re.search(section, file.read_text())

    other = "cuda" if device == "cpu" else "cpu"
    edits = f"one_shot_up_to = 3K\n[{other}_hosts, 2 ranks]\none_shot_up_to = always\n"
    file.write_text(file.read_text() + edits)
    bench = f"{place} -b 3K -e 4K -i 1K --placement out"
    results = report(bench, ALLFOLD_TUNING=str(file))["results"]
    assert [each["allfold"]["algorithm"] for each in results] == ["one_shot", "two_shot"]


def test_under_a_launcher_rank_0_reports(tmp_path):
    launcher = [sys.executable, "-m", "allfold", "run", "--no-labels", "-n", "2"]
    run = run_tune("-o", "-", cwd=tmp_path, launcher=launcher)
    assert (run.returncode, run.stdout.count("[cpu, 2 ranks]")) == (0, 1), run.stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("-n 1", "-n is 1"),
        ("-n two", "'two'"),
        ("-o no/such/folder", "cannot write"),
        ("--mps", "needs --device cuda"),
        ("--simulate-hosts 2x2 -n 2,4", "-n is 2,4, but"),
        ("--device tpu", "'tpu'"),
    ],
)
def test_refusals_write_nothing(arguments, message, tmp_path):
    run = run_tune(*arguments.split(), cwd=tmp_path)
    assert run.returncode == 2
    assert message in run.stderr
    assert not list(tmp_path.iterdir())
