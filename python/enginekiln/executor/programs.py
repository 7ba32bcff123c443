"""The command lines of an executor's processes."""

import hashlib
import os
import socket
from pathlib import Path
from typing import NamedTuple

from enginekiln.executor.buildbox import SANDBOX_RUNNER
from enginekiln.executor.certificates import CLIENT_FILES
from enginekiln.executor.layout import Layout
from enginekiln.executor.settings import NO_GPU, Settings
from enginekiln.executor.software import SYSTEM_PATH, Software
from enginekiln.gpu.arch import visible_gpus

# A result takes about 200 bytes there.
_REDIS_MEMORY = "256mb"


class Program(NamedTuple):
    name: str
    command: list[str]
    environment: dict[str, str] | None = None


class Slot(NamedTuple):
    """What one worker offers."""

    name: str
    gpu: str
    jobs: int
    device: str  # For CUDA_VISIBLE_DEVICES.


def daemon(software: Software, name: str) -> list[str]:
    """It runs in the executor's folder, from the copy in `run`."""
    return [software.program("python3.13"), "-EsB", "-m", f"run.{name}"]


def daemon_sources() -> list[Path]:
    return sorted(Path(__file__).with_name("daemons").glob("*.py"))


def store_programs(software: Software, layout: Layout) -> list[Program]:
    postgres = [software.program("postgres"), "-D", str(layout.folder / "postgres")]
    postgres += ["-h", "", "-k", f'"{layout.sockets}"', "-c", "max_wal_size=256MB"]
    # A crash may then lose the last moment's queue, which clients send again.
    postgres += ["-c", "synchronous_commit=off", "-c", "dynamic_shared_memory_type=mmap"]
    redis = [software.program("redis-server"), "--port", "0", "--dir", str(layout.folder / "redis")]
    redis += ["--unixsocket", f"{layout.sockets}/redis", "--appendonly", "yes", "--save", ""]
    redis += ["--maxmemory", _REDIS_MEMORY, "--maxmemory-policy", "allkeys-lru"]
    return [
        Program("postgres", [*daemon(software, "unprivileged"), *postgres]),
        Program("redis", redis),
    ]


def server_program(software: Software, layout: Layout, settings: Settings) -> Program:
    command = [*daemon(software, "grid"), "server", "start", str(layout.run / "grid.yml")]
    store = {"STORE_BYTES": str(settings.store_bytes), "LAST_REFUSAL": str(layout.last_refusal)}
    return Program("server", command, store)


def slots(settings: Settings) -> list[Slot]:
    """A GPU's worker takes one test at a time and nothing else, and others see no GPU."""
    if settings.gpus is None:
        devices = [(gpu.arch, gpu.uuid) for gpu in visible_gpus()]
    else:
        devices = [(arch, str(index)) for index, arch in enumerate(settings.gpus)]
    offered = [Slot(f"gpu{n}", arch, 1, device) for n, (arch, device) in enumerate(devices)]
    return offered + ([Slot("cpu", NO_GPU, settings.cpu_jobs, "")] if settings.cpu_jobs else [])


def worker_id(layout: Layout, slot: Slot) -> str:
    """The same after a restart, so that the server gives the old session's action out again."""
    folder = hashlib.sha256(os.fsencode(layout.folder)).hexdigest()[:4]
    return f"{socket.gethostname()}-{folder}-{slot.name}"


def _connection(layout: Layout, settings: Settings, service: str) -> list[str]:
    if settings.serves:
        options = {"remote": f"unix:{layout.sockets}/grid"}
    elif settings.uses_tls:
        files = (str(layout.credentials / name) for name in CLIENT_FILES)
        options = dict(zip(("server-cert", "client-cert", "client-key"), files, strict=True))
        options["remote"] = f"https://{settings.address}"
    else:
        options = {"remote": f"http://{settings.address}"}
    return [f"--{service}-{key}={value}" for key, value in (options | {"retry-limit": "6"}).items()]


def worker_programs(
    buildbox: dict[str, str], layout: Layout, settings: Settings, confined: bool
) -> list[Program]:
    local = f"unix:{layout.sockets}/cache"
    cache = [buildbox["buildbox-casd"], f"--bind={local}", *_connection(layout, settings, "cas")]
    cache += [f"--quota-high={settings.worker_cache_bytes}", "--shutdown-deadline=2"]
    workers = []
    for slot in slots(settings):
        command = [
            buildbox["buildbox-worker"],
            *_connection(layout, settings, "bots"),
            *(
                "--bots-request-timeout=10",
                "--graceful-shutdown-timeout=1",
                f"--cas-remote={local}",
            ),
            f"--buildbox-run={buildbox[SANDBOX_RUNNER if confined else 'buildbox-run-hosttools']}",
            "--runner-arg=--staging-mode=copy-or-link",
            *(f"--concurrent-jobs={slot.jobs}", f"--platform=gpu={slot.gpu}"),
            worker_id(layout, slot),
        ]
        environment = {"CUDA_VISIBLE_DEVICES": slot.device, "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
        if confined:
            environment["PATH"] = f"{layout.sockets}:{SYSTEM_PATH}"
        # Containers point at the driver's libraries this way.
        if slot.device and (libraries := os.environ.get("LD_LIBRARY_PATH")):
            environment["LD_LIBRARY_PATH"] = libraries
        workers.append(Program(f"worker-{slot.name}", command, environment))
    return [Program("worker-cache", [*cache, str(layout.folder / "worker")]), *workers]
