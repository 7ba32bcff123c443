"""The step that packs a kernel cache as a wheel, so that it is installed beside its engine."""

from pathlib import Path

from enginekiln.base.errors import InputError
from enginekiln.engines.embedded import kernel_cache
from enginekiln.wheels.wheel import WheelName, write_new_wheel

_METADATA = """\
Metadata-Version: 2.1
Name: {0.distribution}
Version: {0.version}
Summary: The kernels that one launch of the engine compiled and tuned
"""


def pack(*, cache: Path, file: str, out: Path) -> None:
    """Write the wheel `file`, which holds the kernel cache as it is."""
    try:
        kernel_cache.read_index(cache)
    except ValueError as error:
        raise InputError(f"the kernel cache {error}. Run `enginekiln warm` again.") from None
    files = {f"{kernel_cache.FOLDER}/{cache.name}": cache.read_bytes()}
    write_new_wheel(out / file, files, _METADATA.format(WheelName.parse(file)))
