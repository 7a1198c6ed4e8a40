"""From the times of forced choices to the thresholds that would pick the fastest."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from statistics import geometric_mean

#: By size, then by "algorithm/protocol": the time over that of the library's own choice.
Times = Mapping[int, Mapping[str, float]]
Cost = Callable[[int], float]

_ALGORITHMS = ("one_shot", "two_shot")


@dataclass(frozen=True)
class Medium:
    """A kind of section in a tuning file, and what is measured for it."""

    name: str
    choices: tuple[str, ...]
    first_size: int
    last_size: int

    def sizes(self) -> list[int]:
        """The powers of two, and the points halfway between them."""
        powers = [
            2**n for n in range(self.first_size.bit_length() - 1, self.last_size.bit_length())
        ]
        return sorted(powers + [power * 3 // 2 for power in powers[:-1]])


_STAGED = ("one_shot/simple", "two_shot/simple")
CPU = Medium("cpu", (*_STAGED, "one_shot/ll", "one_shot/direct", "two_shot/direct"), 2**6, 2**19)
CUDA = Medium("cuda", (*_STAGED, "one_shot/ll", "two_shot/ll"), 2**12, 2**24)
HOSTS = Medium("hosts", _STAGED, 2**8, 2**22)


@dataclass(frozen=True)
class Fit:
    #: In bytes, under their names in a tuning file. Infinite for a choice that always wins.
    thresholds: dict[str, float]
    #: The library's own time over that with these thresholds, as a geometric mean.
    gain: float


def _crossover(sizes: list[int], shorter: Cost, longer: Cost) -> int:
    """How many sizes should go the `shorter` way. One stray size cannot outweigh the rest."""
    losses = [math.log(shorter(size) / longer(size)) for size in sizes]
    return min(range(len(sizes) + 1), key=lambda count: sum(losses[:count]))


def fit(times: Times, medium: Medium, ranks: int, lends_any_buffer: bool) -> Fit:
    """Follows the plans in src/plan: `ll` if it may, else `direct` if it may, else `simple`."""
    sizes = sorted(times)
    # Lending gains with the length, so losing at these sizes says nothing about longer ones.
    up_to, starting = [0, *sizes], [*sizes, 2 * sizes[-1]]
    found: dict[str, float] = {}

    def best(*choices: str) -> Cost:
        return lambda size: min(times[size][choice] for choice in choices)

    def planned(algorithm: str, lends: bool) -> Cost:
        def cost(size: int) -> float:
            hop = size if algorithm == "one_shot" else size / ranks
            if f"{algorithm}/ll" in medium.choices and hop <= found["ll_up_to"]:
                return times[size][f"{algorithm}/ll"]
            direct = lends and size >= found.get("direct_from", math.inf)
            return times[size][f"{algorithm}/{'direct' if direct else 'simple'}"]

        return cost

    if "one_shot/ll" in medium.choices:
        found["ll_up_to"] = up_to[_crossover(sizes, best("one_shot/ll"), best("one_shot/simple"))]
    if "one_shot/direct" in medium.choices:
        direct = best("one_shot/direct", "two_shot/direct")
        found["direct_from"] = starting[_crossover(sizes, best(*_STAGED), direct)]
    one_shot, two_shot = (planned(algorithm, lends_any_buffer) for algorithm in _ALGORITHMS)
    most: float = up_to[_crossover(sizes, one_shot, two_shot)]
    # Ranks that take turns on a GPU never gain from a second hop.
    if medium is CUDA and most == sizes[-1]:
        most = math.inf
    # The times were taken on buffers that can be lent.
    tuned = [planned(_ALGORITHMS[size > most], lends=True)(size) for size in sizes]
    return Fit({"one_shot_up_to": most, **found}, 1 / geometric_mean(tuned))
