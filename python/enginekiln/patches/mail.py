"""Decodes patches that were saved from a mail program, as `git am` does."""

import re

from enginekiln.base.text import decode, encode

ENVELOPE = r"From \S+ +\w{3} \w{3} +\d+ \d\d:\d\d"
_WRAPPED = r"(?im)^Content-(Transfer-Encoding: *(quoted-printable|base64)|Type: *multipart/)"
_HEAD = rf"(?:{ENVELOPE}.*\n)?(?:[\w-]+:.*\n(?:[ \t]+\S.*\n)*)+\r?\n"


def unwrapped(text: str) -> str:
    """Replace each MIME mail in the text with its decoded body and attachments."""
    if not re.search(_WRAPPED, text):
        return text
    return "".join(map(_unwrapped_mail, re.split(f"(?m)^(?={ENVELOPE})", text)))


def _unwrapped_mail(text: str) -> str:
    head = re.match(_HEAD, text)
    if not (head and re.search(_WRAPPED, head[0])):
        return text
    import email  # noqa: PLC0415 (slow to import, and seldom needed)

    mail = email.message_from_bytes(encode(text))
    bodies = []
    for part in mail.walk():
        if part.is_multipart() or part.get_content_type() == "text/html":
            continue
        if _is_decoded(str(part["Content-Transfer-Encoding"]).lower(), str(part.get_payload())):
            del part["Content-Transfer-Encoding"]
        body = part.get_payload(decode=True)
        bodies.append(decode(body) if isinstance(body, bytes) else "")
    # In a multipart mail, the parser drops each part's last line end.
    return head[0] + ("\n" if mail.is_multipart() else "").join([*bodies, ""])


def _is_decoded(encoding: str, body: str) -> bool:
    """Say whether a body is already plain text, although its header names an encoding."""
    if "base64" in encoding:
        return "\n@@ " in body
    return "quoted" in encoding and bool(re.search(r"=(?![0-9A-F]{2}|[ \t]*\r?$)", body, re.M))
