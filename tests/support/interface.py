"""Describes what scripts and programs rely on, so that two versions can be compared."""

import ast


def json_keys(value, path=""):
    """Each key's path and type. A null or an empty list says nothing of what it may hold."""
    found = set() if value is None else {f"{path or '.'}: {type(value).__name__}"}
    if isinstance(value, dict):
        for key, item in value.items():
            found |= {f"{path}.{key}"} | json_keys(item, f"{path}.{key}")
    elif isinstance(value, list):
        for item in value:
            found |= json_keys(item, f"{path}[]")
    return found


def python_names(package):
    """The public names of yue2_kernels, with the parameters of those that take any."""
    names = dict(_exported(package, package / "__init__.py"))
    for entries in sorted(package.glob("kernels/*/entries.py")):
        names |= {f"{entries.parent.name}:{k}": v for k, v in _exported(package, entries)}
    return names


def _definitions(path):
    found = {}
    for node in ast.parse(path.read_text()).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            found[node.name] = node
        elif isinstance(node, ast.ImportFrom):
            found |= {alias.asname or alias.name: (node.module, alias.name) for alias in node.names}
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            named = (n for target in targets for n in ast.walk(target) if isinstance(n, ast.Name))
            value = found[node.value.id] if isinstance(node.value, ast.Name) else node.value
            found |= {name.id: value for name in named}
    return found


def _exported(package, path):
    definitions = _definitions(path)
    if "__all__" in definitions:
        public = ast.literal_eval(definitions["__all__"])
    else:
        functions = (n for n, node in definitions.items() if isinstance(node, ast.FunctionDef))
        public = [name for name in functions if not name.startswith("_")]
    for name in public:
        yield from _described(package, name, definitions[name])


def _described(package, name, node):
    if isinstance(node, tuple):
        module, original = node
        if module == package.name:
            yield from (
                (f"{name}.{k}", v) for k, v in _exported(package, package / f"{original}.py")
            )
        else:
            source = package.parent / f"{module.replace('.', '/')}.py"
            yield from _described(package, name, _definitions(source)[original])
    elif isinstance(node, ast.FunctionDef):
        for parameter in ast.walk(node.args):
            if isinstance(parameter, ast.arg):
                parameter.annotation = None
        yield name, f"({ast.unparse(node.args)})"
    else:
        yield name, None
        for member in node.body if isinstance(node, ast.ClassDef) else ():
            if isinstance(member, ast.AnnAssign):
                yield f"{name}.{member.target.id}", None
            elif isinstance(member, ast.FunctionDef) and (
                member.name == "__init__" or not member.name.startswith("_")
            ):
                yield from _described(package, f"{name}.{member.name}", member)
