"""One run's calls on one clock, and who was late in them."""

from __future__ import annotations

from allfold._trace import clocks
from allfold._trace.lateness import busy_times, find_lateness
from allfold._trace.reading import Process


class Timeline:
    def __init__(self, processes: list[Process]) -> None:
        self.processes = processes
        everyone = [member for process in processes for member in process.members]
        # The ranks that `grow` adds may not know the name.
        names = {member.id: member.group for member in everyone if member.rank == 0}
        for member in everyone:
            member.group = names.get(member.id, member.group)
        #: With the largest groups first. Those that no rank used are left out.
        used = {member.id for member in everyone if len(member.calls)}
        self.members = sorted(
            (member for member in everyone if member.id in used),
            key=lambda member: (-member.size, member.group, member.id, member.rank),
        )
        #: The one with the largest group first.
        self.jobs = list(dict.fromkeys(member.job for member in self.members))
        self.largest_correction = clocks.align(self.members)
        self.busy = busy_times(self.members)
        self.lateness = find_lateness(self.members, self.busy)
        #: In nanoseconds.
        self.end = max(
            int(member.calls[edge].max(initial=0))
            for member in self.members
            for edge in ("begin", "end")
        )

    def of_job(self, job: str) -> str:
        """The words that tell a rank or a group from its namesakes in other jobs, if any."""
        return f" of job {job}" * (len(self.jobs) > 1)
