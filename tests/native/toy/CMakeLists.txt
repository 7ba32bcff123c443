find_package(Python)
set(CMAKE_CXX_STANDARD 17)
set(CUTLASS_REVISION v0.1)
Python_add_library(_C MODULE USE_SABI 3
  csrc/bindings.cpp
  csrc/scale.cpp
  csrc/offset.cpp
  csrc/total.cpp
  csrc/state.cpp
  csrc/left/twin.cu
  csrc/right/twin.cu
  csrc/kernels.cu
  csrc/launcher.cu
)
target_include_directories(_C PRIVATE csrc)
set_source_files_properties(csrc/left/twin.cu csrc/kernels.cu csrc/launcher.cu
  PROPERTIES COMPILE_OPTIONS "-gencode=arch=compute_80,code=sm_80;-gencode=arch=compute_80,code=compute_80")
set_source_files_properties(csrc/right/twin.cu
  PROPERTIES COMPILE_OPTIONS "-gencode=arch=compute_90a,code=sm_90a")
set_source_files_properties(csrc/kernels.cu csrc/launcher.cu
  PROPERTIES COMPILE_FLAGS -static-global-template-stub=false)
