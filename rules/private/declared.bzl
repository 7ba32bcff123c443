"""Names the tools' and the lanes' repositories from outside them, with no `use_repo` for each."""

_IMPORTED = "enginekiln_python"

# Bzlmod starts the names of all of one extension's repositories alike. Under WORKSPACE it is empty.
REPOSITORY_PREFIX = Label("@" + _IMPORTED).workspace_name.removesuffix(_IMPORTED)

def declared(label):
    """Takes a label as WORKSPACE has it, such as `@enginekiln_git//:files`, or the start of one."""
    return "@@" + REPOSITORY_PREFIX + label.removeprefix("@") if REPOSITORY_PREFIX else label
