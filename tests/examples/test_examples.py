"""The Python examples run as their headers say. tests/install builds the C++ one."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from conformance import oracle

pytest.importorskip("sklearn")
EXAMPLES = Path(__file__).parents[2] / "examples"
SUMMARY = r"accuracy [\d.]+%, weights \w+"


def run_example(name, device, *flags):
    return subprocess.run(
        [sys.executable, "-m", "allfold", "run", "-n", "4", *flags, str(EXAMPLES / name)],
        env={**os.environ, "ALLFOLD_DEVICE": device},
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    ).stdout


@pytest.fixture
def train_with_oracle(monkeypatch):
    """Trains without the library, on `ranks_at(step)` ranks."""
    monkeypatch.syspath_prepend(EXAMPLES)
    from digits import Classifier

    def train(ranks_at):
        model = Classifier("cpu")
        for step in range(300):
            gradients = [model.gradients(step, rank) for rank in range(ranks_at(step))]
            model.update(oracle.reduce(gradients, "avg"))
        assert float(re.search(r"([\d.]+)%", model.summary())[1]) > 95
        return model.summary()

    return train


def test_both_bucket_sizes_give_the_oracles_weights(device, train_with_oracle):
    output = run_example("train.py", device)
    assert f"4 ranks on {device}" in output
    assert re.findall(SUMMARY, output) == [train_with_oracle(lambda _: 4)] * 2


def test_three_ranks_finish_after_one_is_killed(device, train_with_oracle):
    output = run_example("survive.py", device, "--keep-going")
    assert output.count("rank 2 died") == 3
    assert len(re.findall(r"Carrying on from step 100 as rank \d of 3", output)) == 3
    expected = train_with_oracle(lambda step: 4 if step < 100 else 3)
    assert re.findall(f"Finished on 3 ranks: ({SUMMARY})", output) == [expected] * 3
