"""What a running executor has: processes, workers and stored bytes."""

from contextlib import suppress

from enginekiln.base.errors import InputError
from enginekiln.commands.executor import programs, supervision
from enginekiln.commands.executor.layout import Layout
from enginekiln.commands.executor.settings import Settings
from enginekiln.commands.executor.software import Software, install_software


def _query(software: Software, layout: Layout, statement: str) -> list[list[str]] | None:
    psql = (software.program("psql"), "-XAt", "-h", layout.sockets, "-U", "grid", "postgres")
    try:
        rows = software.run("ask the database", *psql, "-c", statement).splitlines()
    except InputError:
        return None
    return [row.rsplit("|", 2) for row in rows]


def database_is_ready(software: Software, layout: Layout) -> bool:
    return _query(software, layout, "select 1") is not None


def workers(software: Software, layout: Layout) -> dict[str, dict[str, object]]:
    statement = (
        "select bot_id, property_label, max_capacity from bots join property_labels on "
        "name = bot_name where expiry_time > now() at time zone 'utc' order by bot_id"
    )
    rows = _query(software, layout, statement) or []
    return {name: {"gpu": gpu, "jobs": int(jobs)} for name, gpu, jobs in rows}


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


def describe(layout: Layout) -> dict[str, object]:
    settings = Settings.read(layout.folder)
    if not settings or not supervision.is_running(layout):
        return {"running": False, "healthy": False}
    software = install_software()
    lines = supervision.control(software, layout, "status").splitlines()
    processes = {name: state.lower() for name, state, *_ in map(str.split, lines)}
    for name in processes:
        if (layout.run / f"{name}.failed").exists():
            processes[name] = "restarting"
    report: dict[str, object] = {
        "running": True,
        "healthy": set(processes.values()) == {"running"},
        "address": f"{'grpcs' if settings.uses_tls else 'grpc'}://{settings.address}",
        "processes": processes,
    }
    if not settings.serves:
        offers = {programs.worker_id(layout, slot): slot for slot in programs.slots(settings)}
        return report | {"workers": {n: {"gpu": s.gpu, "jobs": s.jobs} for n, s in offers.items()}}
    return report | {
        "workers": workers(software, layout),
        "store": {"bytes": _stored_bytes(layout), "limit": settings.store_bytes},
        "refused": _last_refusal(layout),
    }
