"""Looks for code that could make a name or a module exist although no statement or file shows it.

This reads whole modules and searches the package, so it is asked only about what seems missing.
Each answer errs towards yes, which lets the patch pass.
"""

import ast
import re
from collections.abc import Iterator
from typing import NamedTuple

from enginekiln.patches.names.outline import Reference, imported_names, reference_of
from enginekiln.patches.names.package import IMPORT_LIST, Module, Package

# With these variables or attributes, a module can bind any name in itself.
_REFLECTIVE_VARIABLES = {"globals", "exec", "eval", "__path__", "__spec__", "__builtins__"}
_REFLECTIVE_ATTRIBUTES = {"f_globals", "f_locals", "__globals__", "global_enum", "_convert_"}
_OWN_NAME = ("__name__", "__package__")
_ONLY_READ = ("getattr", "hasattr", "dir", "print", "isinstance")
_SETS_ATTRIBUTES = re.compile(rb"setattr|__dict__|\bvars\(")
_SETS_MODULES = re.compile(
    rb"sys\.modules(\[.*\]\s*=[^=]|\[\n|\.setdefault|\.update|\s*\|=)"
    rb"|from sys import.*modules|meta_path"
)
_SETS_CALLERS_NAMES = re.compile(rb"\bf_globals|\bf_locals|__globals__|modules\[.*__module__")


class Reflection(NamedTuple):
    """What the whole of a module does to its own names, beyond its top-level statements."""

    binds_anything: bool
    names: frozenset[str] = frozenset()  # Those that it binds with `global` or `:=`.

    def may_bind(self, name: str) -> bool:
        return self.binds_anything or name in self.names


def reflection_of(module: Module) -> Reflection:
    """Read a whole module for ways in which it binds names indirectly."""
    if (nodes := _nodes(module)) is None or any(map(_is_reflection, nodes)):
        return Reflection(True)
    names = {name for node in nodes if isinstance(node, ast.Global) for name in node.names}
    names |= {node.target.id for node in nodes if isinstance(node, ast.NamedExpr)}
    return Reflection(False, frozenset(names))


def registers_modules(module: Module) -> bool:
    """Say whether a module's code puts modules into `sys.modules`, or adds a finder."""
    return bool(_SETS_MODULES.search(module.source or b""))


def _is_reflection(node: ast.AST) -> bool:
    match node:
        case ast.Name(word) | ast.alias(word):
            return word in _REFLECTIVE_VARIABLES or word in _REFLECTIVE_ATTRIBUTES
        case ast.Attribute(attr=word):
            return word in _REFLECTIVE_ATTRIBUTES
        case ast.Subscript(slice=ast.Name(word)) | ast.Assign(value=ast.Name(word)):
            return word in _OWN_NAME
        case ast.Subscript(slice=ast.Attribute(attr=word)):
            return word == "__module__"
        case ast.Call(ast.Name("locals" | "vars"), []):
            return True
        case ast.Call():
            # A function that is told a module's name can fill that module.
            is_told = any(getattr(each, "id", "") == "__name__" for each in _arguments(node))
            return is_told and "logger" not in _last_word(node.func).lower()
    return False


def _arguments(call: ast.Call) -> list[ast.expr]:
    return [*call.args, *(keyword.value for keyword in call.keywords)]


def _last_word(node: ast.AST) -> str:
    """Return `c` for `c` and for `a.b.c`, and an empty string for any other expression."""
    match node:
        case ast.Name(word) | ast.Attribute(attr=word):
            return word
    return ""


def _nodes(module: Module) -> list[ast.AST] | None:
    return list(ast.walk(tree)) if (tree := module.syntax()) else None


def _strings(nodes: list[ast.AST]) -> Iterator[str]:
    values = (node.value for node in nodes if isinstance(node, ast.Constant))
    return (value for value in values if isinstance(value, str))


def _is_in_added_data(package: Package, word: str) -> bool:
    """Say whether a patched file that is not Python, such as a `.pth` file, has this word."""
    others = (file for path, file in package.changes.items() if not path.endswith((".py", ".pyi")))
    return any(file and re.search(rf"\b{word}\b".encode(), file.data) for file in others)


def may_set_name(package: Package, module: Module, name: str) -> bool:
    """Say whether other code of the package may set `name` in `module`, or among the builtins."""
    sets_it = re.compile(rf"""\.{name}\b[^\n(.]*=|["']{name}["']""".encode())
    for other in package.mentioning(name):
        if sets_it.search(other.source or b""):
            nodes = _nodes(other)
            if nodes is None or any(_sets_attribute(node, name) for node in nodes):
                return True
    # A function that the module imports may reach into its caller's globals.
    uses = module.outline.uses if module.outline else []
    imported = {".".join([each.reference.module, *each.reference.names[:1]]) for each in uses}
    for helper in map(package.find, imported | {each.reference.module for each in uses}):
        if helper and _SETS_CALLERS_NAMES.search(helper.source or b""):
            return True
    others = package.mentioning(module.name.rpartition(".")[2])
    return _is_in_added_data(package, name) or any(_may_fill(each, module) for each in others)


def _sets_attribute(node: ast.AST, name: str) -> bool:
    """Say whether a node sets the attribute `name` of anything that may be a module."""
    match node:
        case ast.Attribute(owner, attribute, ast.Store()):
            return attribute == name and _last_word(owner) not in ("self", "cls")
        case ast.Call(function, [_, ast.Constant(attribute), *_]):
            return attribute == name and _last_word(function) == "setattr"
        case ast.Subscript(ast.Call(owner) | owner, ast.Constant(attribute), ast.Store()):
            return attribute == name and _last_word(owner) in ("__dict__", "vars", "__builtins__")
    return False


def _may_fill(other: Module, module: Module) -> bool:
    """Say whether `other` gets hold of `module` in a way that lets it set any name there."""
    source, (parent, _, stem) = other.source or b"", module.name.rpartition(".")
    sets_attributes = _SETS_ATTRIBUTES.search(source) or registers_modules(other)
    # The text must import the module as a whole, or spell its name, for a parse to be worth it.
    ways = (
        rf"import\b.*\b{module.name}\b",
        rf"from ({parent}|\.[\w.]*) {IMPORT_LIST}\b{stem}\b",
        *([rf"""["']({parent})?\.?{stem}["']"""] if sets_attributes else []),
    )
    if not any(re.search(way.encode(), source) for way in ways):
        return False
    if (nodes := _nodes(other)) is None:
        return True
    if sets_attributes and {module.name, f".{stem}"}.intersection(_strings(nodes)):
        return True
    imported: dict[str, Reference] = {}
    handed_on: list[ast.expr] = []
    for node in nodes:
        match node:
            case ast.Import() | ast.ImportFrom():
                imported |= imported_names(node, other.package)
            case ast.Call() if _last_word(node.func) not in _ONLY_READ:
                handed_on += _arguments(node)
            case ast.Attribute(value, "__dict__") | ast.Assign(value=value) if sets_attributes:
                handed_on.append(value)
            case ast.List(items) | ast.Tuple(items) if sets_attributes:
                handed_on += items
    references = filter(None, (reference_of(node, imported) for node in handed_on))
    return any(".".join([each.module, *each.names]) == module.name for each in references)


def may_add_module(package: Package, name: str, was_a_file: bool) -> bool:
    """Say whether code of the package may register a module of this name, as an alias does."""
    stem = name.rpartition(".")[2]
    in_string = re.compile(rf"""["'.]{stem}["'.]""".encode())
    for other in package.mentioning(stem):
        source = other.source or b""
        # Tests register mocks, but the engine does not run them.
        registers = registers_modules(other) and not re.search(r"/test(s?/|_)", other.path)
        # A table of aliases may be apart from the code that registers them. Upstream's tables
        # name its real files for other reasons.
        may_be_table = name.encode() in source and (other.path in package.changes or not was_a_file)
        if not (in_string.search(source) and (registers or may_be_table)):
            continue
        if (nodes := _nodes(other)) is None:
            return True
        if registers and any(stem in text.split(".") for text in _strings(nodes)):
            return True
        # A keyword's value is a label, such as that of a logger or a trace, and no table's entry.
        labels = {node.value for node in nodes if isinstance(node, ast.keyword)}
        if may_be_table and name in _strings([node for node in nodes if node not in labels]):
            return True
    return _is_in_added_data(package, stem)
