import dataclasses
import os
import subprocess
import sys

import pytest

from chaos.plan import Ending, make_plan
from chaos.verdict import find_faults
from net.network import TESTS, Namespaces


def test_random_programs_with_faults():
    try:
        with Namespaces(1):
            pass
    except (OSError, subprocess.CalledProcessError) as error:
        pytest.skip(f"network namespaces are not allowed here: {error}")
    variables = {"PYTHONPATH": os.pathsep.join([str(TESTS), *sys.path]), "OMP_NUM_THREADS": "1"}
    run = subprocess.run(
        [sys.executable, "-m", "chaos", "120"],
        env=os.environ | variables,
        capture_output=True,
        text=True,
        check=False,
    )
    assert run.returncode == 0, run.stdout + run.stderr
    assert "programs 120" in run.stdout


def test_the_verdict_finds_each_kind_of_fault():
    plan = dataclasses.replace(
        make_plan(0),
        hosts=(0, 0, 1, 1),
        endings={3: Ending("kill", 1, 0)},
        killed_in_shrink={},
        blocked=(),
    )
    lost = {"what": "error", "kind": "PeerLostError", "shrinks": 0}
    events = [
        {"rank": 0, "what": "hung"},
        {"rank": 0, "what": "wrong"},
        {"rank": 1, "blamed": [2], "step": len(plan.steps) - 1, **lost},
        {"rank": 2, "blamed": [3], "step": 1, **lost},
        {"rank": 0, "what": "trained", "members": [0, 1]},
        {"rank": 2, "what": "trained", "members": [2]},
    ]
    assert {kind for kind, _ in find_faults(plan, events)} == {
        "hang",
        "wrong success",
        "wrong blame",
        "needless failure",
        "second group",
        "did not finish",
    }
