"""Which ranks and links hold a communicator up. docs/debugging.md explains the figures."""

from __future__ import annotations

import dataclasses

from allfold import _core


@dataclasses.dataclass(frozen=True)
class RankStatistics:
    """One rank's calls, and how the others have waited for it."""

    rank: int
    global_rank: int
    calls: int
    bytes: int
    waiting_seconds: float
    #: How often it has kept the others waiting by its own fault, and for how long.
    arrived_last: int
    late_seconds: float
    #: If it is a straggler, the share of recent time for which the others waited for it. Else 0.
    slowdown: float


@dataclasses.dataclass(frozen=True)
class LinkStatistics:
    """The network from one host to another, which are numbered as by `Communicator.host_of`."""

    from_host: int
    to_host: int
    bytes: int
    #: How long a rank has waited for data that had already been sent.
    waiting_seconds: float
    is_slow: bool


@dataclasses.dataclass(frozen=True)
class Statistics:
    """The first three are this rank's own."""

    calls: int
    bytes: int
    waiting_seconds: float
    ranks: list[RankStatistics]
    #: The ranks that have a `slowdown`, the worst first.
    stragglers: list[int]
    #: For each rank, the link on which it has waited longest. The longest wait comes first.
    links: list[LinkStatistics]

    @classmethod
    def of(cls, fields: _core.StatisticsFields) -> Statistics:
        ranks = [RankStatistics(**rank) for rank in fields["ranks"]]
        links = [LinkStatistics(**link) for link in fields["links"]]
        own = ranks[fields["rank"]]
        return cls(own.calls, own.bytes, own.waiting_seconds, ranks, fields["stragglers"], links)
