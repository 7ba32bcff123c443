"""Keeps every test file in a suite that some documented command runs."""

def require_all_in_suites(name, programs):
    """Fails while the package loads if a test file belongs to no suite.

    Args:
      name: The package's name, for the message.
      programs: The targets that `.ci/slow` runs with `bazel run`.
    """
    rules = native.existing_rules()
    members = programs + [target for target, rule in rules.items() if "cpu" in rule["tags"]]
    members += [label.rpartition(":")[2] for rule in rules.values() if rule["kind"] == "test_suite" for label in rule["tests"]]

    # Some suites run test files that they are given as data, on an installed runtime.
    files = [label.removeprefix(":") for target in members for field in ["srcs", "data"] for label in rules.get(target, {}).get(field, [])]
    for file in native.glob(["**/test_*.py"]):
        if file not in files:
            fail("%s/%s is in no test suite. Add it to a target in tests/BUILD.bazel." % (name, file))
