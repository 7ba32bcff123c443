"""Reads which names a module binds, and which modules and names its import is sure to need."""

import ast
import builtins
import warnings
from collections.abc import Collection, Iterator
from typing import NamedTuple

# Besides this Python's builtins: those that `site`, `gettext` and newer Pythons add.
_BUILTINS = {*vars(builtins), "copyright", "credits", "exit", "help", "license", "quit", "_"}
_BUILTINS |= {"PythonFinalizationError", "ImportCycleError", "frozendict", "sentinel"}
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
STAR = "*"


class Reference(NamedTuple):
    """A module that is imported, and the names that are then looked up, each in the one before."""

    module: str
    names: tuple[str, ...] = ()


_TYPE_CHECKING = [Reference(name, ("TYPE_CHECKING",)) for name in ("typing", "typing_extensions")]


class Use(NamedTuple):
    """A reference that is sure to be resolved while a module is imported."""

    reference: Reference
    line: int
    step: int  # The number of the top-level statement.
    variable: str = ""  # The global name that it starts from, unless it is an import statement.


def parse(source: bytes) -> ast.Module | None:
    """Parse a module. Return None if this Python cannot, as the syntax may be newer."""
    with warnings.catch_warnings(action="ignore"):
        try:
            return ast.parse(source)
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            return None


def imported_module(node: ast.ImportFrom, package: str) -> str:
    """Return the absolute name of the module that a `from` statement in `package` imports."""
    parts = package.split(".") if package else []
    if node.level > len(parts):
        return "." * node.level + (node.module or "")
    above = parts[: len(parts) + 1 - node.level] if node.level else []
    return ".".join([*above, *filter(None, [node.module])])


def imported_names(node: ast.Import | ast.ImportFrom, package: str) -> dict[str, Reference]:
    """Map each name that an import statement binds to what it stands for."""
    if isinstance(node, ast.ImportFrom):
        module = imported_module(node, package)
        return {each.asname or each.name: Reference(module, (each.name,)) for each in node.names}
    found = {}
    for each in node.names:
        top, *rest = each.name.split(".")
        found[each.asname or top] = Reference(top, tuple(rest) if each.asname else ())
    return found


class Outline:
    """The top level of one module.

    `bound` has every name that a statement may bind, even under a condition. `uses` has only what
    runs under no condition, in no `try` or `with` block, and in no function.
    """

    def __init__(self, tree: ast.Module, name: str, package: str, lazy_annotations: bool) -> None:
        self.bound: dict[str, int] = {}  # The first step that binds each name.
        self.stars: dict[str, int] = {}  # The same, for each module of a `from ... import *`.
        self.uses: list[Use] = []
        self.listed: list[str] | None = None  # The names of a literal `__all__`.
        self._name, self._package, self._lazy_annotations = name, package, lazy_annotations
        self._imported: dict[str, Reference] = {}  # The names that surely hold an import by now.
        self._step = 0
        self._read_top_level(tree.body)

    def _read_top_level(self, body: list[ast.stmt]) -> None:
        for statement in body:
            self._step += 1
            self._read_statement(statement, None)
            if isinstance(statement, ast.If) and self._reference(statement.test) in _TYPE_CHECKING:
                self._read_top_level(statement.orelse)
                continue
            for node in _in_scope(statement):
                if isinstance(node, ast.ImportFrom) and node.names[0].name == STAR:
                    self.stars.setdefault(imported_module(node, self._package), self._step)
                    self._imported.clear()
                    continue
                for name in self._bound_by(node):
                    self.bound.setdefault(name, self._step)
                    self._imported.pop(name, None)
            if isinstance(statement, ast.Import | ast.ImportFrom):
                self._imported |= imported_names(statement, self._package)
            match statement:
                case ast.Assign([ast.Name("__all__")], ast.List(items) | ast.Tuple(items)):
                    names = [str(item.value) for item in items if isinstance(item, ast.Constant)]
                    self.listed = names if len(names) == len(items) else None

    def _bound_by(self, node: ast.AST) -> Collection[str]:
        match node:
            case ast.Name(id=name, ctx=ast.Store()) | ast.MatchMapping(rest=str(name)):
                return [name]
            case ast.Import() | ast.ImportFrom():
                return imported_names(node, self._package)
        # Functions, classes, `except ... as` and the patterns of `match` have this field.
        own_name = getattr(node, "name", None)
        return [own_name] if isinstance(own_name, str) else []

    def _read_statement(self, statement: ast.stmt, class_names: set[str] | None) -> None:
        """Record a statement's uses. In a class, `class_names` are those that it has so far."""
        references = []
        if isinstance(statement, ast.Import):
            references = [Reference(each.name) for each in statement.names]
        elif isinstance(statement, ast.ImportFrom):
            module = imported_module(statement, self._package)
            references = [Reference(module, (each.name,)) for each in statement.names]
            self._lazy_annotations |= Reference("__future__", ("annotations",)) in references
        self.uses += [Use(reference, statement.lineno, self._step) for reference in references]
        pending = [*filter(None, _sure_expressions(statement, self._lazy_annotations))][::-1]
        while pending:
            node = pending.pop()
            if isinstance(node, ast.expr) and (variable := _variable(node)):
                # A class has names of its own, and Python renames those with two underscores.
                if class_names is None or not (variable in class_names or variable[:2] == "__"):
                    self._read_variable(node, variable)
            else:
                pending += [*filter(None, _sure_operands(node))][::-1]
        if isinstance(statement, ast.ClassDef) and _has_plain_scope(statement):
            names: set[str] = set()
            for inner in statement.body:
                self._read_statement(inner, names)
                names.update(name for node in _in_scope(inner) for name in self._bound_by(node))

    def _read_variable(self, node: ast.expr, variable: str) -> None:
        """Record the use of a global name, or of a chain of attributes that starts from one."""
        reference = self._reference(node)
        if variable not in self.bound and variable not in _BUILTINS:
            reference = Reference(self._name, (variable,))
        if reference:
            self.uses.append(Use(reference, node.lineno, self._step, variable))

    def _reference(self, node: ast.AST) -> Reference | None:
        return reference_of(node, self._imported)


def reference_of(node: ast.AST, imported: dict[str, Reference]) -> Reference | None:
    """Return what an expression such as `a.b.c` stands for, if `a` is among the imported names."""
    names: list[str] = []
    while isinstance(node, ast.Attribute):
        names.insert(0, node.attr)
        node = node.value
    start = imported.get(node.id) if isinstance(node, ast.Name) else None
    return start and Reference(start.module, (*start.names, *names))


def _variable(node: ast.AST) -> str | None:
    """Return `a` for an expression such as `a` or `a.b.c`."""
    while isinstance(node, ast.Attribute):
        node = node.value
    return node.id if isinstance(node, ast.Name) else None


def _in_scope(statement: ast.stmt) -> Iterator[ast.AST]:
    """Yield the parts of a statement that may bind a name in its own scope, except for `:=`."""
    pending: list[ast.AST] = [statement]
    while pending:
        yield (node := pending.pop())
        if isinstance(node, ast.Assign):
            pending += node.targets
        elif isinstance(node, ast.AnnAssign):
            pending += [node.target] if node.value else []
        elif not isinstance(
            node, (*_FUNCTIONS, ast.ClassDef, ast.Import, ast.ImportFrom, ast.Expr)
        ):
            pending += ast.iter_child_nodes(node)


def _has_plain_scope(node: ast.ClassDef) -> bool:
    """Say whether a class gets no names from type parameters, or from a metaclass that it names."""
    has_metaclass = any(keyword.arg in ("metaclass", None) for keyword in node.keywords)
    return not (has_metaclass or getattr(node, "type_params", None))


def _sure_expressions(node: ast.stmt, lazy_annotations: bool) -> list[ast.AST | None]:
    """List the expressions that a statement evaluates whenever it runs."""
    is_generic = bool(getattr(node, "type_params", None))
    match node:
        case ast.FunctionDef(args=args) | ast.AsyncFunctionDef(args=args):
            every = [*args.posonlyargs, *args.args, args.vararg, *args.kwonlyargs, args.kwarg]
            hints = [*(each and each.annotation for each in every), node.returns]
            hints = [] if lazy_annotations or is_generic else hints
            return [*node.decorator_list, *args.defaults, *args.kw_defaults, *hints]
        case ast.ClassDef():
            return [*node.decorator_list, *([] if is_generic else [*node.bases, *node.keywords])]
        case ast.Assign(targets=[ast.Attribute(value=owner) | ast.Subscript(value=owner)]):
            return [node.value, owner]
        case ast.Assign() | ast.Expr():
            return [node.value]
        case ast.AugAssign():
            return [node.target, node.value]
        case ast.AnnAssign():
            # The target is bound first, so `x: x = 1` works.
            is_own = _variable(node.target) in map(_variable, ast.walk(node.annotation))
            return [node.value, None if lazy_annotations or is_own else node.annotation]
        case ast.If(test=first) | ast.While(test=first) | ast.For(iter=first):
            return [first]
        case ast.Match(subject=first) | ast.With(items=[ast.withitem(context_expr=first), *_]):
            return [first]
    return []


def _sure_operands(node: ast.AST) -> list[ast.AST | None]:
    """List the parts of an expression that are evaluated whenever it is."""
    match node:
        case ast.BoolOp(values=[first, *_]) | ast.IfExp(test=first) | ast.NamedExpr(value=first):
            return [first]
        case ast.Compare():
            return [node.left, node.comparators[0]]
        case ast.Lambda():
            return [*node.args.defaults, *node.args.kw_defaults]
    if isinstance(node, _COMPREHENSIONS):
        return [node.generators[0].iter]
    return [*ast.iter_child_nodes(node)]
