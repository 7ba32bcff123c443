"""Parses shell code with tree-sitter, to find its commands and the variables that it reads."""

import posixpath
import re
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from typing import NamedTuple

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from enginekiln.base.text import decode, encode

SHELLS = ("sh", "bash", "dash")
# These run the command that follows them.
_PREFIXES = ("sudo", "env", "exec", "time", "nice", "xargs")
# These set the variables that their arguments name.
_SETTERS = ("read", "mapfile", "readarray", "getopts", "printf")
# A shell sets these itself, in every image.
_BUILT_IN = re.compile(
    r"PWD|OLDPWD|HOME|PATH|IFS|E?UID|PPID|RANDOM|SECONDS|LINENO|REPLY|OPT(ARG|IND)|PIPESTATUS"
    r"|FUNCNAME|BASH\w*|MAPFILE|\d+|_"
)
_REPEATED = ("function_definition", "while_statement", "for_statement", "c_style_for_statement")
_JOINING = ("program", "list")


class Command(NamedTuple):
    """A simple command. Its words have no quotes, and the variables in them are not expanded."""

    words: list[str]
    heredoc: str | None  # Its standard input, if the script spells that out.
    is_piped: bool  # Whether its standard input is another command's output.

    @property
    def program(self) -> str:
        return posixpath.basename(self.words[0])

    @property
    def inline_code(self) -> str | None:
        """For an interpreter, the code that it gets with `-c` or as a heredoc."""
        for option, following in zip(self.words[1:], self.words[2:], strict=False):
            if not option.startswith("-"):
                break
            if re.fullmatch(r"-[a-zA-Z]*c", option):
                return following
        return None if self.operands else self.heredoc

    @property
    def operands(self) -> list[str]:
        """The arguments that are no options, up to a `-`, which stands for standard input."""
        words = self.words[1 : self.words.index("-")] if "-" in self.words else self.words[1:]
        return [word for word in words if not word.startswith("-")]


@cache
def _parser() -> Parser:
    return Parser(Language(tree_sitter_bash.language()))


def _below(top: Node) -> Iterator[Node]:
    """Yield a node and all its descendants, in the order of the text."""
    waiting = [top]
    while waiting:
        yield (node := waiting.pop())
        waiting += reversed(node.named_children)


def _above(node: Node) -> Iterator[Node]:
    while parent := node.parent:
        yield (node := parent)


def _text(node: Node) -> str:
    return decode(node.text or b"")


def _unquoted(node: Node) -> str:
    text = _text(node)
    if node.type == "raw_string":
        return text[1:-1]
    if node.type == "string":
        return re.sub(r'\\(?:\n|([\\"$`]))', lambda escape: escape[1] or "", text[1:-1])
    if node.type in ("concatenation", "command_name"):
        return "".join(map(_unquoted, node.children))
    return text


def _command(node: Node) -> Command:
    named = (*node.children_by_field_name("name"), *node.children_by_field_name("argument"))
    words = list(map(_unquoted, named)) or [""]
    while len(words) > 1 and posixpath.basename(words[0]) in _PREFIXES:
        starts = (at for at in range(1, len(words)) if not re.match(r"-|\w+=", words[at]))
        words = words[next(starts, -1) :]
    # The grammar attaches the last command's redirections to the whole list that it ends.
    ended = (up for up in _above(node) if up.type == "redirected_statement")
    bodies = [
        part
        for statement in ended
        if (body := statement.child_by_field_name("body")) and body.end_byte == node.end_byte
        for redirection in statement.children_by_field_name("redirect")
        for part in redirection.children
        if part.type == "heredoc_body"
    ]
    is_piped = bool(node.parent and node.parent.type == "pipeline" and node.prev_sibling)
    return Command(words, _text(bodies[0]) if bodies else None, is_piped)


def _writes_a_file(node: Node) -> bool:
    if node.type != "file_redirect" or not re.match(r"\d*&?>(?!&)", _text(node)):
        return False
    return not any(
        _text(to).startswith("/dev/") for to in node.children_by_field_name("destination")
    )


def _is_only_printed(node: Node) -> bool:
    """Say whether a node is part of an `echo` whose output goes to the build's log."""
    outer = [up for up in _above(node) if up.type not in ("string", "concatenation")]
    return (
        [up.type for up in outer[1:2]] == ["command"]
        and _command(outer[1]).program == "echo"
        and all(up.type in _JOINING for up in outer[2:])
    )


class Script:
    """Parsed shell code. The parser skips what it cannot read, and goes on after it."""

    def __init__(self, text: str) -> None:
        self.text = text
        self._root = _parser().parse(encode(text)).root_node
        self._nodes = list(_below(self._root))
        self.commands = [_command(node) for node in self._nodes if node.type == "command"]

    @property
    def assignments(self) -> Mapping[str, int]:
        """For each variable that the script sets, the offset from which it is first set."""
        found: dict[str, int] = {}
        for node in reversed(self._nodes):
            if node.type == "variable_assignment" and (name := node.child_by_field_name("name")):
                found[_text(name).partition("[")[0]] = node.end_byte
            elif node.type == "variable_name" and node.parent:
                if node.parent.type in ("for_statement", "declaration_command", "unset_command"):
                    found[_text(node)] = node.end_byte
            elif node.type == "command" and (command := _command(node)).program in _SETTERS:
                found |= dict.fromkeys(command.operands, node.end_byte)
        return found

    @property
    def variables_from_outside(self) -> list[str]:
        """The variables that the script reads before it has set them."""
        assignments, found = self.assignments, []
        for node in self._nodes:
            if node.type != "variable_name" or not node.parent:
                continue
            if node.parent.type not in ("simple_expansion", "expansion") or _is_only_printed(node):
                continue
            name, outer = _text(node), list(_above(node))
            # A function or a loop may run after an assignment that comes later in the text.
            is_own = any(up.end_byte == assignments.get(name) for up in outer[1:4])
            is_repeated = not is_own and any(up.type in _REPEATED for up in outer)
            is_set = name in assignments and (is_repeated or assignments[name] <= node.start_byte)
            found += [] if is_set or _BUILT_IN.fullmatch(name) else [name]
        return list(dict.fromkeys(found))

    def split_off_end(self, is_wanted: Callable[[Command], bool]) -> tuple[str, str]:
        """Split the text before its last statements that write no file and run wanted commands."""
        unwanted = (
            node.start_byte
            for node in self._nodes
            if _writes_a_file(node) or (node.type == "command" and not is_wanted(_command(node)))
        )
        last, data = max(unwanted, default=-1), encode(self.text)
        starts = [] if self._root.has_error else [s.start_byte for s in _statements(self._root)]
        start = next((start for start in starts if start > last), len(data))
        return decode(data[:start]), decode(data[start:])


def _statements(top: Node) -> list[Node]:
    """List the statements that are joined by `&&`, `;` or new lines, in order."""
    found, waiting = [], [top]
    while waiting:
        node = waiting.pop()
        body = node.child_by_field_name("body") if node.type == "redirected_statement" else None
        if body and body.type == "list":
            waiting.append(body)
        elif node.type in _JOINING and "||" not in (child.type for child in node.children):
            waiting += reversed(node.named_children)
        elif node.type != "comment":
            found.append(node)
    return found
