"""What to run, and how each rank starts."""

import dataclasses
import os
import resource
import subprocess

from allfold import get_unique_id
from allfold.cli._processes import die_with


@dataclasses.dataclass(frozen=True)
class Job:
    command: list[str]
    size: int
    keep_going: bool
    labels: bool
    grace: float
    variables: dict[str, str] = dataclasses.field(default_factory=dict)
    # Further variables that hold the rank.
    rank_variables: tuple[str, ...] = ()
    #: How many failed ranks are replaced.
    replacements: int = 0
    #: The ranks keep the caller's, although the supervisor raises its own.
    descriptor_limits: tuple[int, int] = dataclasses.field(
        default_factory=lambda: resource.getrlimit(resource.RLIMIT_NOFILE)
    )

    def environment(self) -> dict[str, str]:
        """What all ranks share, with a new unique id."""
        return {
            # Output arrives as it is printed, although it goes to a pipe.
            "PYTHONUNBUFFERED": "1",
            # Or every rank's BLAS takes every core.
            "OMP_NUM_THREADS": str(max(1, len(os.sched_getaffinity(0)) // self.size)),
            **os.environ,
            **self.variables,
            "ALLFOLD_SIZE": str(self.size),
            "ALLFOLD_ID": get_unique_id(local=True).hex(),
        }

    def start(self, rank: int, environment: dict[str, str]) -> subprocess.Popen[bytes]:
        """Starts a rank as the leader of a process group.

        Python runs in the child before `exec`, so no thread but the relay may be running.
        """
        supervisor = os.getpid()

        def prepare() -> None:
            os.setpgid(0, 0)
            die_with(supervisor)
            resource.setrlimit(resource.RLIMIT_NOFILE, self.descriptor_limits)

        output = subprocess.PIPE if self.labels else None
        rank_variables = ("ALLFOLD_RANK", "ALLFOLD_LOCAL_RANK", *self.rank_variables)
        return subprocess.Popen(
            self.command,
            env=environment | dict.fromkeys(rank_variables, str(rank)),
            stdin=None if rank == 0 else subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            preexec_fn=prepare,
        )
