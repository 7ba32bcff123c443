"""Compiles start only while the memory that they declare is really there."""

import re
import threading
import time

import pytest

from enginekiln.base.memory import available_gb
from enginekiln.pipeline.graph.module_memory import memory_gb
from enginekiln.pipeline.runner import Runner
from enginekiln.pipeline.step import Output, Step

GIB = 1 << 30
V1, V2 = "sys/fs/cgroup/memory", "sys/fs/cgroup"


@pytest.mark.parametrize(
    ("cgroups", "files", "expected"),
    [
        ("0::/", {}, 20),
        ("0::/a", {f"{V2}/a/memory.max": "max", f"{V2}/a/memory.current": GIB}, 20),
        # A parent's limit counts. The page cache can be dropped, and shared memory cannot.
        (
            "0::/a/b",
            {
                f"{V2}/a/memory.max": 8 * GIB,
                f"{V2}/a/memory.current": 7 * GIB,
                f"{V2}/a/memory.stat": f"shmem {GIB}\ninactive_file {GIB}\nactive_file {2 * GIB}",
            },
            4,
        ),
        # A container sees its own cgroup at the top.
        (
            "5:cpu:/other\n4:memory:/docker/a",
            {
                f"{V1}/memory.limit_in_bytes": 4 * GIB,
                f"{V1}/memory.usage_in_bytes": 3 * GIB,
                f"{V1}/memory.stat": f"inactive_file {GIB}\ntotal_inactive_file {2 * GIB}",
            },
            3,
        ),
    ],
)
def test_the_available_memory_is_the_least_that_is_left(tmp_path, cgroups, files, expected):
    machine = f"MemTotal:  {64 << 20} kB\nMemFree:  1024 kB\nMemAvailable:  {20 << 20} kB"
    for name, text in {"proc/meminfo": machine, "proc/self/cgroup": cgroups, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert available_gb(tmp_path) == expected


def test_steps_run_together_only_as_far_as_they_fit(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("enginekiln.pipeline.runner.available_gb", lambda: 10.5)
    monkeypatch.setattr("os.sched_getaffinity", lambda _pid: range(8))
    running, seen, pair = [], [], threading.Barrier(2, timeout=60)

    def call(_runner, step, _out):
        running.append(step.memory_gb)
        seen.append(list(running))
        if step.memory_gb in (8, 2):
            pair.wait()  # These two fit together, so neither may wait for the other to end.
        time.sleep(0.02)
        running.remove(step.memory_gb)

    monkeypatch.setattr(Runner, "call", call)
    sizes = enumerate([4, 12, 2, 4, 8, 4])
    steps = [Step("", "f", {"n": str(n)}, "", code=["f.py"], memory_gb=size) for n, size in sizes]
    Runner(tmp_path).prepare(Step("", "g", {"all": list(map(Output, steps))}, ""))
    assert len(seen) == len(steps)
    assert [together for together in seen if sum(together) > 10] == [[12]]
    assert re.findall(r"may take (\d+) GiB", capsys.readouterr().err) == ["12"]


@pytest.mark.parametrize(
    ("library", "source", "peak_gb", "at_most_gb"),
    [
        ("fused_moe_120", "generated/a/gemm_grouped_sm120_M128_BS_group0.generated.cu", 8.3, 12),
        ("batch_prefill_with_kv_cache_dtype_q_bf16", "generated/a/mask_1.cu", 0.5, 2),
        ("fused_moe_120", "site/a/logger.cpp", 0.2, 1),
        ("fp8_blockscale_gemm_90", "site/a/fp8_blockscale_gemm.cu", 4.1, 6),
        ("fp8_blockscale_gemm_90", "site/a/deepgemm_jit_setup.cu", 0.5, 2),
    ],
)
def test_a_measured_source_reserves_its_peak(library, source, peak_gb, at_most_gb):
    assert peak_gb < memory_gb(library, source) <= at_most_gb
