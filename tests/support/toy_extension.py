"""A vLLM release with a real extension of a few sources, which loads without a GPU."""

import json
import subprocess
import sys
import zipfile
from pathlib import Path

from support import toy

from enginekiln.fetch.toolchains import installed

FOLDER = Path(__file__).parent.parent / "native/toy"
LIBRARY = "vllm/_C.abi3.so"
FILES = {
    str(path.relative_to(FOLDER)): path.read_text()
    for path in (FOLDER / "CMakeLists.txt", *FOLDER.glob("csrc/**/*.*"))
}
SOURCES = [word for word in FILES["CMakeLists.txt"].partition("\n)")[0].split() if "/" in word]
# What its ops give. Those that launch a kernel say whose it is: see runtime.cpp.
UPSTREAMS, OURS, ATTRIBUTE = 1, 2, 1000
STOCK = {"scale": 2, "offset": 12, "total": 8, "at_start": 14, "pointer": 10, "limits": 120}
STOCK |= {"caught": 50, "calls": 1, "product": ATTRIBUTE + UPSTREAMS}
STOCK |= dict.fromkeys(("left", "right", "left_shared", "right_shared"), UPSTREAMS)
_IMPORT = """
import ctypes, importlib, json, sys
ctypes.CDLL(sys.argv[1], ctypes.RTLD_GLOBAL)
sys.path.insert(0, sys.argv[2])
module = importlib.import_module(sys.argv[3])
print(json.dumps({name: value for name, value in vars(module).items() if name[0] != "_"}))
"""


class Upstream:
    """Compiles the release as its CMake file says, with none of our commands."""

    def __init__(self, folder, cpu="x86_64", files=FILES):
        self.folder, self.cpu, self.files = folder, cpu, files
        gcc = installed("gcc" if cpu == "x86_64" else f"gcc_{cpu}")
        self.tool = lambda name: gcc / f"bin/{cpu}-conda-linux-gnu-{name}"
        self._standard = [gcc / "lib/libstdc++.so.6", "-l:libstdc++.a"]
        for path, text in files.items():
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / path).write_text(text)
        self.objects = [self.compile(source) for source in SOURCES]
        self.runtime = folder / "libcudart.so.13"
        soname = "-Wl,-soname,libcudart.so.13"
        self.runtime.write_bytes(self.link([FOLDER / "runtime.cpp"], "-fPIC", "-ldl", soname))

    def run(self, *words):
        subprocess.run(words, cwd=self.folder, check=True)

    def compile(self, source, *flags):
        out = f"{source}{''.join(flags)}.o"
        words = ["-O2", "-Icsrc", f"-I{installed('python')}/include/python3.12", *flags]
        if source.endswith(".cu"):
            code = "90a,code=sm_90a" if "right" in source else "80,code=[sm_80,compute_80]"
            words += [
                "-Xcompiler=-fPIC",
                "-ccbin",
                self.tool("gcc"),
                f"-gencode=arch=compute_{code}",
            ]
            words += ["-static-global-template-stub=false"] * ("twin" not in source)
            self.run(installed("cuda") / "nvidia/cu13/bin/nvcc", *words, "-c", source, "-o", out)
        else:
            self.run(self.tool("gcc"), "-fPIC", *words, "-c", source, "-o", out)
        return out

    def link(self, objects, *flags):
        self.run(self.tool("gcc"), "-shared", *objects, *flags, *self._standard, "-o", "out.so")
        return (self.folder / "out.so").read_bytes()

    def publish(self, project, library=None, files=None):
        toy.publish(project.index, sdist_only=self.files | (files or {}), cpu=self.cpu)
        members = toy.PACKAGE | {LIBRARY: library or self.link(self.objects)}
        toy.write_wheel(project.index, members, cpu=self.cpu)

    def results(self, wheel, python=(sys.executable,), folder="vllm", module="_C"):
        site = wheel.with_suffix("")
        zipfile.ZipFile(wheel).extractall(site)
        command = [*python, "-c", _IMPORT, self.runtime, site / folder, module]
        return json.loads(subprocess.check_output(command))


def patch(edits, files=FILES):
    """For each file: its new text, None to delete it, or a pair of old and new text."""
    text = ""
    for path, edit in edits.items():
        if isinstance(edit, tuple):
            assert edit[0] in files[path]
        after = files[path].replace(*edit, 1) if isinstance(edit, tuple) else edit
        text += toy.diff(path, files.get(path), after)
    return text
