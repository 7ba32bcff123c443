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
        "packages": "str: as JSON, the lane's own choices that this wheel must ask for",
        "runtime": "dict of str: the `cpu`, `python` and `cuda` of its lane",
        "sdist": "File or None: the sdist, repacked as a zip",
        "suffix": "str: what those choices add to a wheel's version",
        "wheel": "File",
    },
)

SeriesInfo = provider(
    doc = "A folder of patches.",
    fields = {
        "cmake": "list of File: what reads upstream's build files, if a patch may reach them",
        "files": "list of File",
        "folder": "str: where they are; empty if there are none",
        "patch_set": "str: the series' part of a wheel's version",
        "shown_as": "str: the folder as the user knows it",
    },
)

PlanInfo = provider(
    doc = "The target, and what a series does to a release. Every later step reads this.",
    fields = {
        "needs": "list of str: as in ReleaseInfo",
        "overlay": "File: the plan's changes",
        "patch_set": "str: as in SeriesInfo, and then the release's suffix",
        "target": "struct(cpu, python, cuda, archs), as enginekiln.lanes.target",
        "upstream": "File: the release's wheel",
    },
)

CudaArchInfo = provider(doc = "The GPU architecture being built.", fields = {"arch": "str, such as sm120"})

ArchsInfo = provider(doc = "The architectures of a wheel for several.", fields = {"archs": "list of str"})

FlagInfo = provider(doc = "A build setting.", fields = {"value": "bool"})

ModulesInfo = provider(doc = "Prebuilt modules.", fields = {"suffix": "str: ends the version of a wheel that holds them"})

ExtensionInfo = provider(
    doc = "An extension's compiled sources.",
    fields = {
        "gcc": "depset of File",
        "gcc_folder": "str",
        "link": "File: as enginekiln.steps.native.linking reads it",
        "objects": "list of File",
    },
)

ExtensionsInfo = provider(doc = "Those that a wheel takes.", fields = {"extensions": "list of ExtensionInfo"})
