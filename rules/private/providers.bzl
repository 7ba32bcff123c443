"""The providers by which enginekiln's rules pass information to each other."""

PythonInfo = provider(
    doc = "Python code, and where to import it from.",
    fields = {
        "files": "depset of File",
        "roots": "depset of struct(path, short_path): folders for the import path",
    },
)

StepInfo = provider(
    doc = "A step of the build graph.",
    fields = {
        "arch": "str: if set, a build for several architectures needs the step only for this one",
        "command": "struct: all that `run_command` needs to register its action",
        "outputs": "dict of File, by the names that the graph gives them",
    },
)

CudaArchInfo = provider(doc = "The GPU architecture being built.", fields = {"arch": "str, such as sm120"})

ArchsInfo = provider(doc = "The architectures that --archs names.", fields = {"archs": "list of str"})
