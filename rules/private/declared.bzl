"""Names the tools' and the lanes' repositories from outside them, with no `use_repo` for each."""

_IMPORTED = "enginekiln_python"

# Bzlmod starts the names of all of one extension's repositories alike. Under WORKSPACE it is empty.
_PREFIX = Label("@" + _IMPORTED).workspace_name.removesuffix(_IMPORTED)

# For GCC. Paths end up in binaries, which must not tell Bzlmod from WORKSPACE.
PLAIN_PATH_FLAGS = ["-ffile-prefix-map=external/%s=external/" % _PREFIX] if _PREFIX else []

def plain_path(file):
    """The `short_path` that WORKSPACE gives it."""
    return file.short_path.replace("../" + _PREFIX, "../")

def declared(label):
    """Takes a label as WORKSPACE has it, such as `@enginekiln_git//:files`, or the start of one."""

    # buildifier: disable=canonical-repository
    return "@@" + _PREFIX + label.removeprefix("@") if _PREFIX else label
