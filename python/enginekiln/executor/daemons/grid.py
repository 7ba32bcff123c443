"""Runs BuildGrid's `bgd` command with our own store, GPU routing and connection to Redis."""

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
_CONNECTED_GPUS = sqlalchemy.text(
    "select distinct property_label from bots join property_labels on name = bot_name "
    "where expiry_time > :now"
)
_load_scheduler = object_definitions["!sql-scheduler"]


class GpuRouting(DynamicPropertySet):
    """Sends each action to a worker with the GPU that it names, or else to a CPU worker.

    An action for which no such worker is connected fails at once, where BuildGrid would queue it.
    """

    sql: Any

    def execution_properties(self, platform: Platform) -> tuple[str, dict[str, list[str]]]:
        _label, properties = super().execution_properties(platform)
        wanted = properties.get("gpu", [_NO_GPU])[0]
        with self.sql.session() as session:
            now = datetime.now(UTC).replace(tzinfo=None)
            offered = sorted(session.scalars(_CONNECTED_GPUS, {"now": now}))
        if wanted not in offered:
            machine = "any machine, with --jobs," if wanted == _NO_GPU else f"an {wanted} machine,"
            raise FailedPreconditionError(
                f"this action needs a worker with gpu={wanted}, and the executor has "
                f"{', '.join(f'gpu={gpu}' for gpu in offered) or 'no worker'}. "
                f"On {machine} run `enginekiln executor join`."
            )
        return wanted, {"gpu": [wanted]}


class SocketRedis(RedisProvider):
    """Reaches Redis through a Unix socket, so that it needs neither a port nor a password."""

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
