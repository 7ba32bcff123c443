"""A small sglang-kernel in upstream's layout, with the repositories that its build fetches."""

from support import fatbins, toy
from support.forge import Repository
from support.toy_extension import patch

FOLDER = "python/sglang/kernels/aot/"
SCHEMA = "scale(Tensor x, int by) -> Tensor"
_CMAKE = """cmake_minimum_required(VERSION 3.26)
project(kernels LANGUAGES CXX CUDA)
include(FetchContent)
enable_language(CUDA)
find_package(CUDAToolkit REQUIRED)
find_package(Torch REQUIRED)
set(CMAKE_CXX_STANDARD 17)
FetchContent_Declare(repo-cutlass URL https://${MIRROR}/NVIDIA/cutlass/archive/@cutlass@.tar.gz)
FetchContent_Populate(repo-cutlass)
FetchContent_Declare(repo-triton URL https://${MIRROR}/triton-lang/triton/archive/v1.tar.gz)
FetchContent_Populate(repo-triton)
FetchContent_Declare(
  repo-flashinfer
  GIT_REPOSITORY https://github.com/flashinfer-ai/flashinfer
  GIT_TAG @flashinfer@
)
FetchContent_Populate(repo-flashinfer)
include_directories(${PROJECT_SOURCE_DIR}/include ${repo-cutlass_SOURCE_DIR}/include)
set(SOURCES csrc/common_extension.cc csrc/scale.cu ${repo-flashinfer_SOURCE_DIR}/csrc/norm.cc)
set(FLAGS -gencode=arch=compute_90a,code=sm_90a -gencode=arch=compute_120a,code=sm_120a)
foreach(number 90 100)
  set(name common_ops_sm${number}_build)
  Python_add_library(${name} MODULE USE_SABI ${SKBUILD_SABI_VERSION} WITH_SOABI ${SOURCES})
  target_compile_options(${name} PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:${FLAGS} -DBUILD=${number}>)
  set_target_properties(${name} PROPERTIES OUTPUT_NAME common_ops)
  target_link_libraries(${name} PRIVATE ${TORCH_LIBRARIES} c10 cuda)
  install(TARGETS ${name} LIBRARY DESTINATION sgl_kernel/sm${number})
endforeach()
Python_add_library(infllm_ops MODULE WITH_SOABI csrc/infllm.cc)
install(TARGETS infllm_ops LIBRARY DESTINATION "sgl_kernel")
include(cmake/flashmla.cmake)
"""
_MODULE = """#include <Python.h>
#include "sgl_kernel_ops.h"
const char* schema = "scale(Tensor x, "  // The input.
                     "int by) -> Tensor";
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "common_ops"};
PyMODINIT_FUNC PyInit_common_ops() {
  PyObject* module = PyModule_Create(&definition);
  PyModule_AddIntConstant(module, "scale", scale());
  PyModule_AddIntConstant(module, "norm", norm());
  return module;
}
"""
FILES = {
    "cmake/flashmla.cmake": 'file(READ "${repo-flashmla_SOURCE_DIR}/a.h" A)\nset(B csrc/mla.cc)\n',
    "csrc/common_extension.cc": _MODULE,
    "csrc/infllm.cc": '#include "limits.cuh"\n',
    "csrc/limits.cuh": "const int kMost = 1;\n",
    "csrc/mla.cc": '#include "sgl_kernel_ops.h"\nint call() { return mla(1); }\n',
    "csrc/scale.cu": '#include "limits.cuh"\n__global__ void kernel(int* x) { *x = kMost; }\n'
    "int scale() { return 2 * BUILD; }\n",
    "include/sgl_kernel_ops.h": "#pragma once\nint scale();\nint norm();\nint mla(int x);\n",
}
_NORM = "#include <cutlass/factor.h>\nint norm() { return kOfCutlass; }\n"
_OTHER_LIBRARIES = ("flashmla_ops.abi3.so", "infllm_ops.cpython-310-x86_64-linux-gnu.so")


class SglangKernel(Repository):
    """Each repository moves on after a release, so only the right commits give `norm` as 3."""

    def __init__(self, project, upstream):
        cutlass = Repository(project, "NVIDIA/cutlass")
        flashinfer = Repository(project, "flashinfer-ai/flashinfer")
        cmake = _CMAKE.replace("@flashinfer@", flashinfer.commit({"csrc/norm.cc": _NORM}))
        factor = {"include/cutlass/factor.h": "const int kOfCutlass = 3;\n"}
        self.files = FILES | {"CMakeLists.txt": cmake.replace("@cutlass@", cutlass.commit(factor))}
        cutlass.edit("3", "4", name=next(iter(factor)))
        flashinfer.edit("return", "return 10 +", name="csrc/norm.cc")
        super().__init__(project, "sgl-project/sglang")
        self._upstream = upstream

    def publish(self, version, kernel_version, schema=SCHEMA, more=None):
        """Release SGLang and its kernels, and return the commit that those were built from."""
        package = {
            "sgl_kernel/__init__.py": "",
            "sgl_kernel/version.py": f"__version__ = {kernel_version!r}\n",
        }
        files = self.files | {f"python/{name}": text for name, text in package.items()}
        commit = self.commit({FOLDER + name: text for name, text in files.items()})
        self.edit('"norm", ', '"norm", 100 + ', name=f"{FOLDER}csrc/common_extension.cc")
        self.git("tag", f"v{version}")
        (source := self.project.root / "schema.c").write_text(f'const char* s = "{schema}";')
        package |= {
            f"sgl_kernel/sm{n}/common_ops.abi3.so": self._upstream.link([source], "-s", "-fPIC")
            for n in (90, 100)
        }
        package |= {f"sgl_kernel/{n}": fatbins.library(["sm_90a"]) for n in _OTHER_LIBRARIES}
        index = self.project.index
        toy.write_wheel(index, package | (more or {}), "sglang_kernel", kernel_version)
        needs = [f"sglang-kernel=={kernel_version}"]
        toy.write_wheel(index, {"sglang/__init__.py": ""}, "sglang", version, needs)
        return commit

    def diff(self, edits):
        """Write edits as a diff from SGLang's repository."""
        files = {FOLDER + name: text for name, text in self.files.items()}
        return patch({FOLDER + name: edit for name, edit in edits.items()}, files)
