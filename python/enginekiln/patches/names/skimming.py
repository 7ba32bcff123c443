"""Blanks out the bodies of a module's functions, which are most of what it costs to parse.

This goes by indentation, so odd formatting can mislead it. It therefore only screens a series: a
fault counts only if it is then found in the whole modules too.
"""

import re

_FUNCTION = re.compile(
    rb"""
    ^(?P<header>(?P<indent>[ ]*)(?:async[ ])?def[ ].*(?:\n(?P=indent)[ )].*)*?:\n)
    (?P<body>\n*(?P<inner>(?P=indent)[ ]+).*\n(?:(?P=indent)[ ].*\n|\n)*)
    """,
    re.M | re.X,
)


def skim(source: bytes) -> bytes:
    """Replace the body of each function with `pass`. Line numbers are not kept."""
    return _FUNCTION.sub(_without_body, source)


def _without_body(function: re.Match[bytes]) -> bytes:
    ends_in_a_string = any(function["body"].count(quote) % 2 for quote in (b'"""', b"'''"))
    return function[0] if ends_in_a_string else function["header"] + function["inner"] + b"pass\n"
