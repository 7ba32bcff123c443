"""Builds the command lines of an executor's databases, its server and its workers."""

import hashlib
import os
import socket
from typing import NamedTuple

from enginekiln.executor import software
from enginekiln.executor.buildbox import PLAIN_RUNNER, SANDBOX_RUNNER
from enginekiln.executor.certificates import CLIENT_FILES
from enginekiln.executor.paths import Paths
from enginekiln.executor.settings import NO_GPU, Settings
from enginekiln.gpu.arch import BACKENDS, DEFAULT_VENDOR

# One cached result takes about 200 bytes in Redis.
_REDIS_MEMORY = "256mb"

# The sandbox offers only this vendor's device files.
_BACKEND = BACKENDS[DEFAULT_VENDOR]


class Program(NamedTuple):
    """A process that the supervisor keeps running."""

    name: str
    command: list[str]
    environment: dict[str, str] | None = None


class Worker(NamedTuple):
    """What one worker offers to the server: a GPU, or some CPU jobs."""

    name: str
    gpu: str  # An architecture, or NO_GPU.
    jobs: int
    # The GPU's number in PCI order, or empty for none. A UUID would crash vLLM 0.22.
    device: str

    def id(self, paths: Paths) -> str:
        """Return an id that survives a restart, so that the server reassigns a cut-off action."""
        folder = hashlib.sha256(os.fsencode(paths.root)).hexdigest()[:4]
        return f"{socket.gethostname()}-{folder}-{self.name}"


def server_programs(paths: Paths, settings: Settings) -> list[Program]:
    """Return PostgreSQL for the queue, Redis for the action cache, and the BuildGrid server.

    Without TLS, a gate in front of the server keeps the machine's other users out.
    """
    postgres = [software.program("postgres"), "-D", str(paths.root / "postgres")]
    postgres += ["-h", "", "-k", f'"{paths.sockets}"', "-c", "max_wal_size=256MB"]
    # Without synchronous commits, a crash may lose the newest requests. Clients send them again.
    postgres += ["-c", "synchronous_commit=off", "-c", "dynamic_shared_memory_type=mmap"]
    redis = [software.program("redis-server"), "--port", "0", "--dir", str(paths.root / "redis")]
    redis += ["--unixsocket", f"{paths.sockets}/redis", "--appendonly", "yes", "--save", ""]
    redis += ["--maxmemory", _REDIS_MEMORY, "--maxmemory-policy", "allkeys-lru"]
    grid = [*software.daemon("grid"), "server", "start", str(paths.run / "grid.yml")]
    store = {"STORE_BYTES": str(settings.store_bytes), "LAST_REFUSAL": str(paths.last_refusal)}
    gate = [*software.daemon("gate"), *map(str, settings.address), f"{paths.sockets}/grid"]
    return [
        Program("postgres", [*software.daemon("unprivileged"), *postgres]),
        Program("redis", redis),
        Program("server", grid, store),
        *([] if settings.uses_tls else [Program("gate", gate)]),
    ]


def planned_workers(settings: Settings) -> list[Worker]:
    """Plan one worker for each GPU, which runs one action at a time, and one for the CPU jobs."""
    if settings.gpus is None:
        devices = [(gpu.arch, str(gpu.number)) for gpu in _BACKEND.visible_gpus()]
    else:
        devices = [(arch, str(index)) for index, arch in enumerate(settings.gpus)]
    workers = [Worker(f"gpu{n}", arch, 1, device) for n, (arch, device) in enumerate(devices)]
    return workers + ([Worker("cpu", NO_GPU, settings.cpu_jobs, "")] if settings.cpu_jobs else [])


def _connection_options(paths: Paths, settings: Settings, service: str) -> list[str]:
    """Return buildbox's options for reaching the server's `bots` or `cas` service."""
    if settings.serves:
        options = {"remote": f"unix:{paths.sockets}/grid"}
    elif settings.uses_tls:
        files = (str(paths.credentials / name) for name in CLIENT_FILES)
        options = dict(zip(("server-cert", "client-cert", "client-key"), files, strict=True))
        options["remote"] = f"https://{settings.address}"
    else:
        options = {"remote": f"http://{settings.address}"}
    return [f"--{service}-{key}={value}" for key, value in (options | {"retry-limit": "6"}).items()]


def worker_programs(
    buildbox: dict[str, str], paths: Paths, settings: Settings, sandboxed: bool
) -> list[Program]:
    """Return the workers' shared cache of inputs, each worker, and the watcher of that cache."""
    cache_socket = f"unix:{paths.sockets}/cache"
    cache = [buildbox["buildbox-casd"], f"--bind={cache_socket}", "--shutdown-deadline=2"]
    cache += _connection_options(paths, settings, "cas")
    cache += [f"--quota-high={settings.worker_cache_bytes}", str(paths.root / "worker")]
    shared = [buildbox["buildbox-worker"], *_connection_options(paths, settings, "bots")]
    shared += ["--bots-request-timeout=10", "--graceful-shutdown-timeout=1"]
    shared += [f"--cas-remote={cache_socket}", "--runner-arg=--staging-mode=copy-or-link"]
    shared += [f"--buildbox-run={buildbox[SANDBOX_RUNNER if sandboxed else PLAIN_RUNNER]}"]
    found = [Program("worker-cache", cache)]
    for worker in planned_workers(settings):
        own = [f"--concurrent-jobs={worker.jobs}", f"--platform=gpu={worker.gpu}", worker.id(paths)]
        environment = _BACKEND.device_variables(worker.device)
        if sandboxed:  # The folder of the sockets also holds our replacement for `bwrap`.
            environment["PATH"] = f"{paths.sockets}:{software.SYSTEM_PATH}"
        if not worker.device:
            environment["ENGINEKILN_WORKER_GB"] = str(settings.cpu_memory_gb)
        # In a container, this variable is how programs find the GPU driver's libraries.
        if worker.device and (libraries := os.environ.get("LD_LIBRARY_PATH")):
            environment["LD_LIBRARY_PATH"] = libraries
        found.append(Program(f"worker-{worker.name}", shared + own, environment))
    watch = [*software.daemon("cache_watch"), f"{paths.sockets}/supervisor"]
    return [*found, Program("cache-watch", watch + [program.name for program in found])]
