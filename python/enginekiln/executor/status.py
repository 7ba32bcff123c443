"""Reports the state of a running executor: its processes, its workers and its store."""

import json
from contextlib import suppress
from typing import Any

from enginekiln.base.errors import InputError
from enginekiln.executor import programs, software, supervision
from enginekiln.executor.paths import Paths
from enginekiln.executor.sandbox import Sandbox
from enginekiln.executor.settings import Settings

_WORKERS_QUERY = """
select json_object_agg(
    bot_id, json_build_object('gpu', property_label, 'jobs', max_capacity) order by bot_id
) from bots join property_labels on name = bot_name where expiry_time > now() at time zone 'utc'
"""


def query(paths: Paths, statement: str) -> Any:  # noqa: ANN401 - JSON
    """Run an SQL statement that returns JSON. Return None if the database gives no answer."""
    database = f"host={paths.sockets} user=grid dbname=postgres connect_timeout=10"
    psql = (software.program("psql"), "-XAt", database, "-c", statement)
    with suppress(InputError):
        return json.loads(software.run("ask the database", *psql).strip() or "null")


def connected_workers(paths: Paths) -> dict[str, dict[str, object]]:
    """Return the `gpu` and `jobs` of each worker that the server knows, by the worker's id."""
    return query(paths, _WORKERS_QUERY) or {}


def _stored_bytes(paths: Paths) -> int:
    total = 0
    for blob in paths.store.glob("cas/objects/*/*"):
        with suppress(FileNotFoundError):
            total += blob.stat().st_blocks * 512
    return total


def describe(paths: Paths) -> dict[str, Any]:
    """Return the fields that `enginekiln executor status --json` prints."""
    settings = Settings.read(paths.root)
    if not settings or not supervision.is_running(paths):
        return {"running": False, "healthy": False}
    processes = {}
    with suppress(InputError):  # The executor is starting or stopping.
        processes = supervision.states(paths)
    sandbox = Sandbox.read(paths) if "worker-cache" in processes else None
    report = {
        "running": True,
        "healthy": set(processes.values()) == {"running"} and not paths.in_transition.exists(),
        "address": f"{'grpcs' if settings.uses_tls else 'grpc'}://{settings.address}",
        "processes": processes,
        "sandbox": sandbox and {"on": bool(sandbox.command), "obstacle": sandbox.obstacle},
    }
    if not settings.serves:
        workers = programs.planned_workers(settings)
        return report | {"workers": {w.id(paths): {"gpu": w.gpu, "jobs": w.jobs} for w in workers}}
    return report | {
        "workers": connected_workers(paths),
        "store": {"bytes": _stored_bytes(paths), "limit": settings.store_bytes},
        "refused": paths.last_refusal.read_text() if paths.last_refusal.exists() else None,
    }
