"""Times short calls side by side on all ranks. They alternate in rounds, and the slowest counts."""

import statistics
import time
from collections.abc import Callable

import torch

Call = Callable[[], torch.Tensor]

CALLS_IN_A_GRAPH = 20
SECONDS_A_TURN = {"cpu": 0.01, "cuda": 0.002}


def capture(call: Call) -> Call:
    """`torch.cuda.graph` would collect garbage each time, which takes longer than the timing."""
    call()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(capture_error_mode="thread_local")
    for _ in range(CALLS_IN_A_GRAPH - 1):
        call()
    result = call()
    graph.capture_end()

    def replay() -> torch.Tensor:
        graph.replay()
        return result

    return replay


class Timer:
    """`slowest` gives the greatest of all ranks' numbers, and `meet` is a quick barrier."""

    def __init__(
        self, device: str, slowest: Callable[[float], float], meet: Callable[[], None]
    ) -> None:
        self.device, self.slowest, self.meet = device, slowest, meet

    def compare(self, ours: Call, peer: Call, rewrite: Call, rounds: int) -> dict[str, float]:
        """On a GPU the calls are from `capture`. On the CPU `rewrite` comes before each."""

        def seconds(call: Call, repeats: int) -> float:
            self.meet()
            if self.device == "cuda":
                return self.slowest(self._seconds_on_gpu(call, repeats))
            return self.slowest(self._seconds_on_cpu(call, rewrite, repeats))

        one_repeat = seconds(peer, 2) * (CALLS_IN_A_GRAPH if self.device == "cuda" else 1)
        repeats = max(1, int(SECONDS_A_TURN[self.device] / one_repeat))
        times = [(seconds(ours, repeats), seconds(peer, repeats)) for _ in range(rounds)]
        return {
            "time_us": 1e6 * statistics.median(first for first, _ in times),
            "peer_us": 1e6 * statistics.median(second for _, second in times),
            "ratio": statistics.median(second / first for first, second in times),
        }

    def _seconds_on_cpu(self, call: Call, rewrite: Call, repeats: int) -> float:
        total = 0.0
        for _ in range(repeats):
            rewrite()
            self.meet()
            start = time.perf_counter()
            call()
            total += time.perf_counter() - start
        return total / repeats

    def _seconds_on_gpu(self, replay: Call, repeats: int) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        # The ranks leave this replay together.
        replay()
        start.record()
        for _ in range(repeats):
            replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1e3 / repeats / CALLS_IN_A_GRAPH
