"""Writes the YAML configuration of the BuildGrid server."""

import json

from enginekiln.executor.paths import Paths
from enginekiln.executor.settings import Settings


def _public_channel(paths: Paths, settings: Settings) -> str:
    """Describe the port that clients reach. With TLS, it demands a client certificate."""
    if not settings.uses_tls:
        return f'!channel {{address: "{settings.address}", insecure-mode: true}}'
    files = {"server-key": "server.key", "server-cert": "server.crt", "client-certs": "ca.crt"}
    credentials = json.dumps({f"tls-{key}": str(paths.tls / name) for key, name in files.items()})
    return f'!channel {{address: "{settings.address}", insecure-mode: false, credentials: {credentials}}}'  # noqa: E501


def grid_config(paths: Paths, settings: Settings) -> str:
    return f"""\
server:
  - {_public_channel(paths, settings)}
  - !channel {{address: {json.dumps(f"unix:{paths.sockets}/grid")}, insecure-mode: true}}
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
