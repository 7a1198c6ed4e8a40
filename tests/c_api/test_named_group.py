"""A group's name and the check for NaN behind libnccl.so.2."""

from pathlib import Path

from allfold._paths import NCCL_LIBRARY
from python.harness import launch

INVALID_USAGE = 5


def test_a_nan_is_traced_to_its_global_rank_in_a_named_group(device):
    program = Path(__file__).parent / "programs/named.py"
    variables = {"ALLFOLD_CHECK_FINITE": "on", "ALLFOLD_DEVICE": device}
    ended = launch(3, program, NCCL_LIBRARY.resolve(), variables=variables)
    lines = ended.stdout.splitlines()
    assert (ended.returncode, len(lines)) == (0, 3), ended.stderr
    for line in lines:
        assert line.split()[1] == str(INVALID_USAGE)
        assert (
            r'rank 0 holds a NaN at element 2 [group "tensor \xff": rank 0 is global rank 2' in line
        )
