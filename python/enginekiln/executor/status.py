"""What a running executor has: processes, workers and stored bytes."""

import json
from contextlib import suppress
from typing import Any

from enginekiln.base.errors import InputError
from enginekiln.executor import programs, supervision
from enginekiln.executor.layout import Layout
from enginekiln.executor.sandbox import Sandbox
from enginekiln.executor.settings import Settings
from enginekiln.executor.software import Software, install_software

_WORKERS = """
select json_object_agg(
    bot_id, json_build_object('gpu', property_label, 'jobs', max_capacity) order by bot_id
) from bots join property_labels on name = bot_name where expiry_time > now() at time zone 'utc'
"""


def _query(software: Software, layout: Layout, statement: str) -> Any:  # noqa: ANN401 - JSON
    """None if the database gives no answer."""
    database = f"host={layout.sockets} user=grid dbname=postgres connect_timeout=10"
    psql = (software.program("psql"), "-XAt", database, "-c", statement)
    try:
        return json.loads(software.run("ask the database", *psql).strip() or "null")
    except InputError:
        return None


def database_is_ready(software: Software, layout: Layout) -> bool:
    return _query(software, layout, "select to_json(true)") is True


def workers(software: Software, layout: Layout) -> dict[str, dict[str, object]]:
    return _query(software, layout, _WORKERS) or {}


def _stored_bytes(layout: Layout) -> int:
    total = 0
    for blob in layout.store.glob("cas/objects/*/*"):
        with suppress(FileNotFoundError):
            total += blob.stat().st_blocks * 512
    return total


def _last_refusal(layout: Layout) -> str | None:
    with suppress(FileNotFoundError):
        return layout.last_refusal.read_text()
    return None


def describe(layout: Layout) -> dict[str, Any]:
    settings = Settings.read(layout.folder)
    if not settings or not supervision.is_running(layout):
        return {"running": False, "healthy": False}
    processes = {}
    with suppress(InputError):  # It is starting or stopping.
        processes = supervision.states(layout)
    sandbox = Sandbox.read(layout)
    confinement = {"on": bool(sandbox.command), "obstacle": sandbox.obstacle}
    report: dict[str, object] = {
        "running": True,
        "healthy": set(processes.values()) == {"running"} and not layout.unsettled.exists(),
        "address": f"{'grpcs' if settings.uses_tls else 'grpc'}://{settings.address}",
        "processes": processes,
        "sandbox": confinement if "worker-cache" in processes else None,
    }
    if not settings.serves:
        offers = {programs.worker_id(layout, slot): slot for slot in programs.slots(settings)}
        return report | {"workers": {n: {"gpu": s.gpu, "jobs": s.jobs} for n, s in offers.items()}}
    return report | {
        "workers": workers(install_software(), layout),
        "store": {"bytes": _stored_bytes(layout), "limit": settings.store_bytes},
        "refused": _last_refusal(layout),
    }
