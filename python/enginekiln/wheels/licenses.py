"""Reads what a wheel declares about its licence."""

import re

from packaging.licenses import InvalidLicenseExpression, canonicalize_license_expression

from enginekiln.base.text import decode
from enginekiln.wheels.wheel import Wheel

_LONGEST_NAME = 120

# SPDX expressions, or names in a package's own words.
Licenses = tuple[str, ...]


def licenses_of(wheel: Wheel) -> Licenses:
    """Take the most exact statement that the wheel has."""
    if expressions := wheel.header_values("METADATA", "License-Expression"):
        return (expressions[0],)
    lines = wheel.header_values("METADATA", "Classifier")
    classifiers = [
        line.rpartition("::")[2].strip() for line in lines if line.startswith("License ::")
    ]
    # The field `License` holds a name, or a whole text, of which this gives the first line.
    field = [text for text in wheel.header_values("METADATA", "License") if _is_name(text)]
    names = [name for name in classifiers if name != "OSI Approved"]
    return tuple([*filter(as_spdx, field)] or names or field or _files(wheel))


def as_spdx(name: str) -> str:
    """Return a licence as a canonical SPDX expression, or nothing if it is none."""
    try:
        return canonicalize_license_expression(name)
    except InvalidLicenseExpression:
        return ""


def _is_name(text: str) -> bool:
    return 0 < len(text) <= _LONGEST_NAME and not re.search(r"(?i)^unknown$|copyright|^\W*$", text)


def _files(wheel: Wheel) -> list[str]:
    """Name each licence file by its title, if it starts with one, and else by its path."""
    pattern = rf"(?i){re.escape(wheel.dist_info)}/(licenses/)?(licen[sc]e|copying)[^/]*"
    names = []
    for name in sorted(name for name in wheel.names if re.fullmatch(pattern, name)):
        title = " ".join(re.split(r"\n\s*\n", decode(bytes(wheel.read(name))).strip())[0].split())
        is_title = _is_name(title) and title.isprintable() and "licens" in title.lower()
        names.append(title if is_title else f"See {name.partition('/')[2]} in its dist-info folder")
    return names
