"""What a seed stands for: where the ranks are, what they call, and what goes wrong."""

import dataclasses
import random

from conformance import oracle

MOST_HOSTS = 4
ROOTED = ("reduce", "broadcast", "gather", "scatter")
COLLECTIVES = ("allreduce", "reduce_scatter", "allgather", "alltoall", *ROOTED)
# A rank ends in one of these ways once it has finished a step, or in one of those during a step.
BETWEEN_STEPS = ("destroy", "exit", "_exit", "kill", "abort", "abort and _exit")
IN_A_STEP = ("kill soon", "abort soon")


@dataclasses.dataclass(frozen=True)
class Call:
    kind: str
    dtype: str
    op: str
    count: int
    # Both are taken modulo the size. A message goes from `root` to `peer`.
    root: int
    peer: int


@dataclasses.dataclass(frozen=True)
class Step:
    # "plain", "group", "async" or "split"
    form: str
    calls: tuple[Call, ...]


@dataclasses.dataclass(frozen=True)
class Ending:
    how: str
    step: int
    delay: float


@dataclasses.dataclass(frozen=True)
class Plan:
    seed: int
    # One host for each rank.
    hosts: tuple[int, ...]
    steps: tuple[Step, ...]
    # All steps are alike, and a rank at first repeats its failed one without asking the others.
    is_loop: bool
    endings: dict[int, Ending]
    # A rank that is killed this long after it first calls shrink.
    killed_in_shrink: dict[int, float]
    # Before `cut_step`, what the first host of each pair sends to the second begins to vanish.
    blocked: tuple[tuple[int, int], ...]
    cut_step: int
    # How long until the network works again, if it does.
    mended_after: float | None


def _call(draw, kinds):
    dtype, op = draw.choice([pair for pair in oracle.PAIRS if pair[1] != "premul_sum"])
    count = draw.choice([0, 1, 3, 100, 100, 5000, 5000, 70_000])
    return Call(draw.choice(kinds), dtype, op, count, draw.randrange(840), draw.randrange(840))


def _step(draw):
    form = draw.choice(["plain"] * 5 + ["group", "group", "async", "split"])
    if form == "split":
        return Step(form, (_call(draw, COLLECTIVES),))
    kinds = (*COLLECTIVES, "barrier", "ring", *["message"] * 4)
    count = 1 if form == "plain" else draw.randint(1, 4)
    return Step(form, tuple(_call(draw, kinds) for _ in range(count)))


def _blocked(draw, hosts):
    first, second = draw.sample(hosts, 2)
    pairs = [(a, b) for a in hosts for b in hosts if a != b]
    half = draw.sample(hosts, len(hosts) // 2)
    return draw.choice(
        [
            [(first, second)],
            [(first, second), (second, first)],
            [pair for pair in pairs if first in pair],
            [pair for pair in pairs if pair[0] == first],
            [pair for pair in pairs if pair[1] == first],
            [(a, b) for a, b in pairs if (a in half) != (b in half)],
            draw.sample(pairs, draw.randint(1, len(pairs))),
        ]
    )


def make_plan(seed):
    draw = random.Random(seed)
    size = draw.randint(2, 7)
    most_hosts = draw.choice([1, 2, 3, MOST_HOSTS])
    hosts = [draw.randrange(most_hosts) for _ in range(size)]
    if draw.random() < 0.5:
        hosts.sort()
    is_loop = draw.random() < 0.3
    if is_loop:
        call = _call(draw, ("allreduce", "allreduce", "allgather", "broadcast", "reduce", "ring"))
        steps = [Step("plain", (call,))] * 30
    else:
        steps = [_step(draw) for _ in range(draw.randint(3, 12))]
    steps.append(Step("plain", (_call(draw, ("barrier",)),)))

    def ending(hows):
        return Ending(draw.choice(hows), draw.randrange(len(steps)), draw.uniform(1e-5, 4e-3))

    fault = draw.choice(["none", "between", "between", "in", "in", "both", "cut", "cut"])
    hows = {"between": BETWEEN_STEPS, "in": IN_A_STEP}.get(fault, BETWEEN_STEPS + IN_A_STEP)
    is_cut = fault == "cut" and len(set(hosts)) > 1
    spared = fault == "none" or (is_cut and draw.random() < 0.8)
    victims = [] if spared else draw.sample(range(size), min(draw.choice([1, 1, 2, 3]), size - 1))
    later = [victims.pop()] if len(victims) > 1 and draw.random() < 0.5 else []
    return Plan(
        seed,
        tuple(hosts),
        tuple(steps),
        is_loop,
        {rank: ending(hows) for rank in victims},
        {rank: draw.uniform(1e-4, 0.05) for rank in later},
        tuple(_blocked(draw, sorted(set(hosts)))) if is_cut else (),
        draw.randrange(len(steps)),
        draw.choice([None, None, draw.uniform(0.2, 3)]),
    )
