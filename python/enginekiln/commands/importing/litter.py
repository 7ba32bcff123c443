"""What patching by hand leaves behind."""

import re

_LITTER = re.compile(
    r"(^|/)__pycache__/|\.py[co]$|~$|\.(orig|rej|bak|backup|old|save|swp|tmp)([._-]?\d[\w.-]*)?$"
    r"|\.(py|cu|cuh|h)[._-](?!in$|jinja$|j2$)[^/]+$"
)


def is_litter(path: str) -> bool:
    return bool(_LITTER.search(path))
