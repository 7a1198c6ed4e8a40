"""From the times of forced choices to the thresholds that would pick the fastest."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from statistics import geometric_mean

#: By size, then by "algorithm/protocol": the time over that of the library's own choice.
Times = Mapping[int, Mapping[str, float]]
Cost = Callable[[int], float]

#: On GPUs, the choice of ranks that have all registered their buffers. It cannot be forced.
ZERO_COPY = "zero_copy"

_ALGORITHMS = ("one_shot", "two_shot")


@dataclass(frozen=True)
class Medium:
    """A kind of section in a tuning file, and what is measured for it."""

    name: str
    choices: tuple[str, ...]
    first_size: int
    last_size: int
    on_gpu: bool = False

    def sizes(self) -> list[int]:
        """The powers of two, and the points halfway between them."""
        powers = [
            2**n for n in range(self.first_size.bit_length() - 1, self.last_size.bit_length())
        ]
        return sorted(powers + [power * 3 // 2 for power in powers[:-1]])


_STAGED = ("one_shot/simple", "two_shot/simple")
_LOW_LATENCY = ("one_shot/ll", "two_shot/ll", "one_shot/ll128", "two_shot/ll128")
CPU = Medium("cpu", (*_STAGED, "one_shot/ll", "one_shot/direct", "two_shot/direct"), 2**6, 2**19)
CUDA = Medium("cuda", (*_STAGED, *_LOW_LATENCY, "general/simple"), 2**12, 2**26, on_gpu=True)
CPU_HOSTS = Medium("cpu_hosts", _STAGED, 2**8, 2**22)
CUDA_HOSTS = Medium("cuda_hosts", _STAGED, 2**10, 2**24, on_gpu=True)


def medium_of(on_gpu: bool, spans_hosts: bool) -> Medium:
    if spans_hosts:
        return CUDA_HOSTS if on_gpu else CPU_HOSTS
    return CUDA if on_gpu else CPU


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


def fit(times: Times, medium: Medium, ranks: int, zero_copy_on_any_buffer: bool) -> Fit:
    """Follows the plans in src/plan: LL if it may, else `direct` if it may, else `simple`.

    It sets the thresholds of the choices that `times` has.
    """
    sizes = sorted(times)
    measured = times[sizes[0]].keys()
    # Zero-copy gains with the length, so losing at these sizes says nothing about longer ones.
    up_to, starting = [0, *sizes], [*sizes, 2 * sizes[-1]]
    found: dict[str, float] = {}

    def best(*choices: str) -> Cost:
        return lambda size: min(times[size][choice] for choice in choices)

    def planned(algorithm: str, zero_copy: bool) -> Cost:
        def cost(size: int) -> float:
            hop = size if algorithm == "one_shot" else size / ranks
            for protocol in ("ll", "ll128"):
                if f"{algorithm}/{protocol}" in measured and hop <= found[f"{protocol}_up_to"]:
                    return times[size][f"{algorithm}/{protocol}"]
            direct = zero_copy and size >= found.get("direct_from", math.inf)
            return times[size][f"{algorithm}/{'direct' if direct else 'simple'}"]

        return cost

    def last_before(shorter: Cost, longer: Cost) -> float:
        """On a GPU, what wins to the end of the sizes wins beyond it."""
        most = up_to[_crossover(sizes, shorter, longer)]
        return math.inf if medium.on_gpu and most == sizes[-1] else most

    ladder = [each for each in ("ll", "ll128", "simple") if f"one_shot/{each}" in measured]
    for index, protocol in enumerate(ladder[:-1], start=1):
        later = best(*(f"one_shot/{each}" for each in ladder[index:]))
        found[f"{protocol}_up_to"] = up_to[_crossover(sizes, best(f"one_shot/{protocol}"), later)]
    if found.get("ll128_up_to", math.inf) <= found.get("ll_up_to", 0):
        found["ll128_up_to"] = 0
    if "one_shot/direct" in measured:
        direct = best("one_shot/direct", "two_shot/direct")
        found["direct_from"] = starting[_crossover(sizes, best(*_STAGED), direct)]
    most = last_before(*(planned(algorithm, zero_copy_on_any_buffer) for algorithm in _ALGORITHMS))
    if "general/simple" in measured:
        two_shot = planned("two_shot", zero_copy=False)
        found["two_shot_up_to"] = last_before(
            two_shot, lambda size: times[size]["general/simple"] if size > most else two_shot(size)
        )

    def unregistered(size: int) -> float:
        if size > max(most, found.get("two_shot_up_to", math.inf)):
            return times[size]["general/simple"]
        # The times were taken on buffers that allow zero-copy.
        return planned(_ALGORITHMS[size > most], zero_copy=True)(size)

    if ZERO_COPY in measured:
        found["lend_from"] = starting[_crossover(sizes, unregistered, best(ZERO_COPY))]
    least = found.get("lend_from", math.inf)
    tuned = [times[size][ZERO_COPY] if size >= least else unregistered(size) for size in sizes]
    return Fit({"one_shot_up_to": most, **found}, 1 / geometric_mean(tuned))
