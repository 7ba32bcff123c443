"""Reads the user's .condarc, to find conda-forge or its mirrors, and conda's network settings."""

import functools
import os
from pathlib import Path
from typing import Any, NamedTuple

from enginekiln.base.errors import InputError
from enginekiln.base.text import decode_saved
from enginekiln.fetch import bootstrap
from enginekiln.fetch.transport import Transport

CHANNEL = "conda-forge"
# The settings that a CONDA_* variable can override.
_VARIABLES = ("channel_alias", "ssl_verify", "client_ssl_cert", "client_ssl_cert_key")


class CondaClient(NamedTuple):
    channel_urls: list[str]
    transport: Transport


def _configuration_files() -> list[Path]:
    """List the files that exist, in conda's order: a later file overrides an earlier one."""
    home = Path.home()
    config_home = Path(os.environ.get("XDG_CONFIG_HOME") or home / ".config")
    prefixes = map(Path, filter(None, map(os.environ.get, ("CONDA_ROOT", "CONDA_PREFIX"))))
    files = []
    for folder in (Path("/etc/conda"), config_home / "conda", home / ".conda", *prefixes):
        files += [folder / ".condarc", folder / "condarc", *sorted(folder.glob("condarc.d/*.y*ml"))]
    files += [home / ".condarc", home / ".mambarc"]
    files += map(Path, filter(None, map(os.environ.get, ("CONDARC", "MAMBARC"))))
    return [path for path in files if path.is_file()]


def _read_settings() -> dict[str, Any]:
    from ruamel.yaml import YAML, error  # noqa: PLC0415 - from the bootstrap lock

    settings: dict[str, Any] = {}
    for path in _configuration_files():
        try:
            text = os.path.expandvars(decode_saved(path.read_bytes(), path))
            settings |= YAML(typ="safe", pure=True).load(text) or {}
        except (error.YAMLError, TypeError, ValueError) as cause:
            raise InputError(f"{path} is not a valid conda configuration: {cause}") from None
    for key in _VARIABLES:
        if value := os.environ.get(f"CONDA_{key.upper()}"):
            settings[key] = value
    return settings


def _channel_urls(settings: dict[str, Any]) -> list[str]:
    """Return the URLs to try for conda-forge, by the first setting that names any."""
    from rattler import Channel  # noqa: PLC0415 - from the bootstrap lock

    for key in ("mirrored_channels", "custom_multichannels"):
        if mirrors := (settings.get(key) or {}).get(CHANNEL):
            return list(mirrors)
    if base := (settings.get("custom_channels") or {}).get(CHANNEL):
        return [f"{base.rstrip('/')}/{CHANNEL}"]
    listed = [c for c in settings.get("channels") or [] if c.rstrip("/").endswith(f"/{CHANNEL}")]
    if alias := settings.get("channel_alias"):
        listed.append(f"{alias.rstrip('/')}/{CHANNEL}")
    return listed or [Channel(CHANNEL).base_url]


@functools.cache
def conda_client() -> CondaClient:
    bootstrap.load_libraries()
    settings = _read_settings()
    verify = str(settings.get("ssl_verify", True))
    unverified = verify.lower() in ("false", "no", "off", "0")
    is_flag = unverified or verify.lower() in ("true", "yes", "on", "1", "truststore")
    transport = Transport(
        settings.get("proxy_servers") or {},
        ca_bundle=os.environ.get("REQUESTS_CA_BUNDLE") if is_flag else os.path.expanduser(verify),
        client_certificate=settings.get("client_ssl_cert"),
        client_key=settings.get("client_ssl_cert_key"),
        unverified_hosts=("*",) if unverified else (),
        timeout=float(settings.get("remote_read_timeout_secs", 60)),
        retries=int(settings.get("remote_max_retries", 3)),
    )
    return CondaClient([url.rstrip("/") for url in _channel_urls(settings)], transport)
