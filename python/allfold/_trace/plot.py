"""A timeline's lateness as a picture, by rank and time."""

from __future__ import annotations

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from allfold._trace.timeline import Timeline

_MOST_COLUMNS = 120
_JOB_DIGITS = 6


def draw(timeline: Timeline, path: Path) -> None:
    places = _places(timeline)
    ranks = len(places)
    most_delays = max((len(late.times) for late in timeline.lateness.values()), default=0)
    columns = int(np.clip(most_delays // 2, 8, _MOST_COLUMNS))
    edges = np.linspace(0, max(timeline.end, 1) / 1e9, columns + 1)
    seconds = np.zeros((ranks, columns))
    for member, late in timeline.lateness.items():
        seconds[places[member.job_rank]] += np.histogram(late.times, edges, weights=late.seconds)[0]

    figure = Figure(figsize=(9, float(np.clip(1.5 + ranks / 4, 3, 10))), layout="constrained")
    by_time, in_all = figure.subplots(1, 2, sharey=True, width_ratios=(5, 1))
    # One long delay, such as a job's start, must not wash the others out.
    brightest = np.quantile(seconds[seconds > 0], 0.99) if seconds.any() else 1e-3
    rows = np.arange(ranks + 1) - 0.5
    mesh = by_time.pcolormesh(edges, rows, seconds * 1e3, cmap="Reds", vmin=0, vmax=brightest * 1e3)
    by_time.set(title="How long the others waited for each rank", xlabel="time (s)")
    by_time.set(ylabel="global rank", ylim=(rows[-1], rows[0]))
    by_time.yaxis.set_major_locator(MaxNLocator(16, integer=True))
    if len(timeline.jobs) > 1:
        labels = {row: f"{job[:_JOB_DIGITS]}: {rank}" for (job, rank), row in places.items()}
        by_time.yaxis.set_major_formatter(lambda row, _: labels.get(row, ""))
        by_time.set(ylabel="job: global rank")
    figure.colorbar(mesh, ax=by_time, label=f"ms in each {edges[1]:.2g} s", extend="max")
    in_all.barh(np.arange(ranks), seconds.sum(axis=1), color="C3")
    in_all.set(xlabel="in all (s)")
    figure.savefig(path, dpi=110)


def _places(timeline: Timeline) -> dict[tuple[str, int], int]:
    """The row of each job's global ranks. A rank with no file has one too."""
    sizes = dict.fromkeys(timeline.jobs, 0)
    for member in timeline.members:
        sizes[member.job] = max(sizes[member.job], member.global_rank + 1)
    ranks = ((job, rank) for job, size in sizes.items() for rank in range(size))
    return {rank: row for row, rank in enumerate(ranks)}
