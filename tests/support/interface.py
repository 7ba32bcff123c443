"""Describes what scripts and programs rely on, so that two versions can be compared."""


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
