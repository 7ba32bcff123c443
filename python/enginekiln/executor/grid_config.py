"""Writes the YAML configuration of the BuildGrid server."""

import json

from enginekiln.executor.paths import Paths
from enginekiln.executor.settings import Settings


def _channels(paths: Paths, settings: Settings) -> str:
    """List where the server listens. It has a port only with TLS, and demands a certificate there.

    Without TLS, `daemons/gate.py` holds the port.
    """
    channels = [{"address": f"unix:{paths.sockets}/grid", "insecure-mode": True}]
    if settings.uses_tls:
        files = {"server-key": "server.key", "server-cert": "server.crt", "client-certs": "ca.crt"}
        credentials = {f"tls-{key}": str(paths.tls / name) for key, name in files.items()}
        address = str(settings.address)
        channels.append({"address": address, "insecure-mode": False, "credentials": credentials})
    return "\n".join(f"  - !channel {json.dumps(channel)}" for channel in channels)


def grid_config(paths: Paths, settings: Settings) -> str:
    return f"""\
server:
{_channels(paths, settings)}
authorization: {{method: none}}
# Each action that a client waits for holds a thread.
thread-pool-size: 1000
grpc-server-options:
  # gRPC would otherwise share a port with another server.
  grpc.so_reuseport: 0

connections:
  - !sql-connection &sql
    connection-string: {json.dumps(paths.database_url)}
    pool-size: 16
    max-overflow: 16
    pool-timeout: 120
    pool-pre-ping: true
    connection-timeout: 30
    lock-timeout: 30
  - !redis-connection &redis {{host: {json.dumps(f"{paths.sockets}/redis")}, port: 1}}

storages:
  - !disk-storage &store {{path: {json.dumps(str(paths.store))}}}

caches:
  - !redis-action-cache &results
    storage: *store
    redis: *redis
    cache-failed-actions: false

schedulers:
  - !sql-scheduler &scheduler
    storage: *store
    sql: *sql
    action-cache: *results
    # How long a worker that vanished keeps its action.
    bot-session-keepalive-timeout: 30
    session-expiry-timer-interval: 2
    poll-interval: 0.1
    bot-poll-interval: 0.1
    pruner-job-max-age: {{days: 1}}
    assigners:
      - !priority-age-assigner {{interval: 0.1, failure-backoff: 0.3}}
    queue-timeout-configs:
      - !queue-timeout-thread {{job-max-age: {{minutes: 15}}, handling-period: {{minutes: 1}}}}

instances:
  - name: ""
    services:
      - !action-cache {{cache: *results}}
      - !execution {{scheduler: *scheduler}}
      - !cas {{storage: *store}}
      - !bytestream {{storage: *store}}
"""
