"""Times GPU work by replaying a CUDA graph."""

import functools
import statistics
from collections.abc import Callable

import torch

_REPLAYS = 15


def microseconds(work: Callable[[], object]) -> float:
    """The median of 15 runs, after one to warm up."""
    times = []
    for _ in range(_REPLAYS + 1):
        start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        work()
        stop.record()
        stop.synchronize()
        times.append(start.elapsed_time(stop) * 1000)
    return float(statistics.median(times[1:]))


def captured(work: Callable[[], object]) -> Callable[[], None]:
    work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    return graph.replay


@functools.cache
def bytes_per_microsecond() -> float:
    """The rate of a 2 GB copy, counting what is read and what is written."""
    source = torch.randn(1 << 29, device="cuda")
    target = torch.empty_like(source)
    return 2 * source.nbytes / microseconds(lambda: target.copy_(source))
