"""BuildGrid's `bgd`, with three parts of its configuration replaced by stricter ones."""

import os
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import redis
import sqlalchemy
from buildgrid._protos.build.bazel.remote.execution.v2.remote_execution_pb2 import Platform
from buildgrid.server.app import cli
from buildgrid.server.app.settings.parser import object_definitions
from buildgrid.server.exceptions import FailedPreconditionError
from buildgrid.server.redis.provider import RedisProvider
from buildgrid.server.scheduler.properties import DynamicPropertySet

from .bounded_storage import BoundedStorage

_NO_GPU = "none"
_OFFERED = sqlalchemy.text(
    "select distinct property_label from bots join property_labels on name = bot_name "
    "where expiry_time > :now"
)
_load_scheduler = object_definitions["!sql-scheduler"]


class GpuRouting(DynamicPropertySet):
    """An action that names no GPU gets a worker without one, and none waits for no worker."""

    sql: Any

    def execution_properties(self, platform: Platform) -> tuple[str, dict[str, list[str]]]:
        wanted = super().execution_properties(platform)[1].get("gpu", [_NO_GPU])[0]
        with self.sql.session() as session:
            now = datetime.now(UTC).replace(tzinfo=None)
            offered = sorted(session.scalars(_OFFERED, {"now": now}))
        if wanted not in offered:
            machine = "any machine, with --jobs," if wanted == _NO_GPU else f"an {wanted} machine,"
            raise FailedPreconditionError(
                f"this action needs a worker with gpu={wanted}, and the executor has "
                f"{', '.join(f'gpu={gpu}' for gpu in offered) or 'no worker'}. "
                f"On {machine} run `enginekiln executor join`."
            )
        return wanted, {"gpu": [wanted]}


class SocketRedis(RedisProvider):
    """Its host is a socket's path, so that Redis needs neither a port nor a password."""

    def _connect(self) -> tuple[Any, Any]:
        client = redis.Redis(unix_socket_path=self._host_infos[0][0], socket_timeout=30)
        return client, client


def _scheduler(**settings: Any) -> Any:  # noqa: ANN401 - as BuildGrid's loaders
    routing = GpuRouting(
        unique_property_keys={"gpu"},
        match_property_keys={"gpu"},
        wildcard_property_keys={"OSFamily", "ISA"},
        label_key="gpu",
    )
    routing.sql = settings["sql"]
    return _load_scheduler(**settings, property_set=routing)


if __name__ == "__main__":
    object_definitions["!sql-scheduler"] = _scheduler
    object_definitions["!disk-storage"] = lambda path: BoundedStorage(
        path, int(os.environ["STORE_BYTES"]), Path(os.environ["LAST_REFUSAL"])
    )
    object_definitions["!redis-connection"] = SocketRedis
    cli()
