"""What the rules tell each other."""

PythonInfo = provider(
    doc = "Python code, and where to import it from.",
    fields = {
        "files": "depset of File",
        "roots": "depset of struct(path, short_path): folders for the import path",
    },
)

ReleaseInfo = provider(
    doc = "An upstream release.",
    fields = {
        "needs": "list of str: exact versions that replace pins in its metadata",
        "sdist": "File or None: the sdist, repacked as a zip",
        "wheel": "File",
    },
)

SeriesInfo = provider(
    doc = "A folder of patches.",
    fields = {
        "files": "list of File",
        "patch_set": "str: the series' part of a wheel's version",
        "shown_as": "str: the folder as the user knows it",
    },
)

CudaArchInfo = provider(doc = "The GPU architecture being built.", fields = {"arch": "str, such as sm120"})

FlagInfo = provider(doc = "A build setting.", fields = {"value": "bool"})

ModulesInfo = provider(doc = "Prebuilt modules.", fields = {"suffix": "str: ends the version of a wheel that holds them"})
