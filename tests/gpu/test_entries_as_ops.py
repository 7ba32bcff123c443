"""What every entry promises as a torch op: graphs, streams, compilation and named errors."""

import pytest
import torch
from support.entries import ENTRIES, arguments, as_tuple, entry

pytestmark = pytest.mark.parametrize("name", ENTRIES)


def test_a_graph_replays_on_new_input(name):
    static, fresh = arguments(name, "cuda"), arguments(name, "cuda")
    graph = torch.cuda.CUDAGraph()
    # Capture happens on a side stream, so this also shows that the current stream is used.
    with torch.cuda.graph(graph):
        results = [as_tuple(entry(name)(**static)) for _ in range(2)]
    for key, value in fresh.items():
        if isinstance(value, torch.Tensor):
            static[key].copy_(value)
    graph.replay()
    expected = as_tuple(entry(name)(**fresh))
    assert all(all(map(torch.equal, result, expected)) for result in results)


def test_torch_compile_traces_it_whole(name):
    given = arguments(name, "cuda")
    compiled = torch.compile(entry(name), fullgraph=True, backend="aot_eager")
    assert all(map(torch.equal, as_tuple(compiled(**given)), as_tuple(entry(name)(**given))))


def misaligned(tensor):
    return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape)


FAULTS = {
    "dtype": lambda t: t.double(),
    "device": lambda t: t.cpu(),
    "shape": lambda t: t[..., :-1].contiguous(),
    "stride": lambda t: torch.stack([t, t], -1)[..., 0],
    "alignment": misaligned,
    "empty": lambda t: t[:0],
}
READ_ONE_AT_A_TIME = {"boundaries", "row_norms", "positions", "norms", "s", "scale", "bias"}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_wrong_argument_is_named(name, fault):
    given = arguments(name, "cuda")
    for key, value in given.items():
        if not isinstance(value, torch.Tensor) or (
            fault == "alignment" and key in READ_ONE_AT_A_TIME
        ):
            continue
        # The row norms say how many rows the weight must have.
        named = "packed_w" if (key, fault) == ("row_norms", "shape") else key
        with pytest.raises(RuntimeError, match=f": {named} must "):
            entry(name)(**given | {key: FAULTS[fault](value)})
