"""Writes a workspace with two small lanes into the working folder, for Bazel and the CLI to build.

`toy` has a Python patch, a CUDA patch and a patched companion. `installed` is an image's engine.
`served` is a recipe of `toy`. All three declare files and system packages for their images.
"""

import json
from pathlib import Path

from support import images, toy

from enginekiln.base.derived import sha256_of
from enginekiln.base.folders import lock_path
from enginekiln.fetch.pin import Pin
from enginekiln.lanes.lane import LANES, Lane, Release
from enginekiln.lanes.specs import resolve
from enginekiln.lanes.target import Target

KERNEL = (
    "__global__ void fill(int *out) { *out = 1; }\nvoid run(int *out) { fill<<<1, 1>>>(out); }\n"
)
CMAKE = """find_package(Python)
set(CMAKE_CXX_STANDARD 17)
Python_add_library(_C MODULE USE_SABI 3 csrc/kernel.cu csrc/other.cpp)
set_source_files_properties(csrc/kernel.cu PROPERTIES COMPILE_FLAGS "${GENCODES}")
"""
# They share a file, so torch's wheel is copied without it.
PLUGIN = {"plugin/__init__.py": "A = 1\n", "build_backend.py": "A = 1\n"}
TORCH = {"torch/__init__.py": "", "build_backend.py": "A = 2\n"}
PYTHON_PATCH = toy.engine_diff("return 5", "return 55")
PATCHES = {
    # The name has what a BUILD file, a label and a shell would each read as more than text.
    "toy/python 'é' $(x):\".patch": PYTHON_PATCH,
    "toy/cuda.patch": toy.diff("csrc/kernel.cu", KERNEL, KERNEL.replace("= 1", "= 2")),
    "toy/plugin/fix.patch": toy.diff("plugin/__init__.py", "A = 1\n", "A = 2\n"),
    "toy/plugin/series": "fix.patch\n",
    "installed/python.patch": PYTHON_PATCH,
}
RECIPE = """lane: toy
model: "a 'é' $(x) model"
args: [--chat-template, "{{ a }}\\n%s", ""]
env: {NOTE: a=b "c"}
without: [cuda.patch]
image: {files: {/srv/recipe: recipes/served.yaml}, labels: {"é": "$(x)"}}
"""
IMAGE = """env: {PATH: "/srv:$PATH"}
files: {/lib/patches: patches/toy, /srv/link: {link: /lib}}
healthcheck: {test: [CMD, "true"], interval: 1m}
packages: [zstd]
"""


def pin(path, name, version):
    return Pin(name, version, path.name, sha256_of(path), origin="path", location=str(path))


def write_lane(name, release, *runtime):
    path = LANES / f"{name}.json"
    path.write_bytes(Lane(path, release, "3.12", (), runtime, {}).render())


(index := Path("index").absolute()).mkdir()
LANES.mkdir(parents=True)
# Its library cannot be joined, so the patch to one source falls back to a whole compile.
sources = {"CMakeLists.txt": CMAKE, "csrc/kernel.cu": KERNEL, "csrc/other.cpp": "int other;\n"}
wheel = toy.publish(index, sdist_only=sources)
write_lane(
    "toy",
    Release(pin(wheel, "vllm", "9.0"), pin(index / "vllm-9.0.tar.gz", "vllm", "9.0")),
    pin(toy.write_wheel(index, PLUGIN, "plugin", "1.0"), "plugin", "1.0"),
    pin(toy.write_wheel(index, TORCH, "torch", "2.0"), "torch", "2.0"),
)
images.write_layout(Path("base"), images.system())
images.write_layout(Path("upstream"), images.system() | images.python(), images.as_installed(wheel))
write_lane("installed", resolve("oci:upstream", Target()).release)
for name, text in PATCHES.items():
    Path("patches", name).parent.mkdir(parents=True, exist_ok=True)
    Path("patches", name).write_text(text)
Path("recipes").mkdir()
Path("recipes/served.yaml").write_text(RECIPE)
Path("images").mkdir()
for name in ("toy", "installed"):
    Path(f"images/{name}.yaml").write_text(IMAGE)
    lock = json.loads(lock_path("zstd").read_text()) | {"conda": ["zstd"]}
    Path(f"images/{name}.x86_64.lock").write_text(json.dumps(lock))
Path("BUILD.bazel").write_text('exports_files(["BUILD.bazel"])\n')
