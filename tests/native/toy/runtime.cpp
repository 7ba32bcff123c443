// Stands in for CUDA's runtime, and says whose GPU code a launch would run.
#include <dlfcn.h>

#include <cstring>
#include <map>
#include <string>
#include <utility>

namespace {
struct Wrapper {
  long magic;
  const long* container;
};
using Kernel = std::pair<const Wrapper*, std::string>;
std::map<const void*, Kernel> kernels;
std::map<Kernel, int> attributes;
int last;
}  // namespace

extern "C" {
// 1 for upstream's code and 2 for any other, plus the kernel's attribute. 0 for none.
int last_launch() { return std::exchange(last, 0); }

int __cudaLaunchKernel(const void* host) {
  if (!kernels.count(host) || !kernels[host].first->container[1]) return 1;
  Dl_info place;
  dladdr(kernels[host].first, &place);
  last = (strstr(place.dli_fname, ".kept-") ? 1 : 2) + attributes[kernels[host]];
  return 0;
}

int cudaFuncSetAttribute(const void* host, int, int value) {
  if (!kernels.count(host)) return 1;
  attributes[kernels[host]] = value;
  return 0;
}

void __cudaRegisterFunction(const Wrapper* wrapper, const void* host, char*, const char* name) {
  kernels.emplace(host, Kernel{wrapper, name});  // As in CUDA, the first one stays.
}

int __cudaGetKernel(const void** handle, const void* host) {
  *handle = host;
  return 0;
}

void* __cudaRegisterFatBinary(void* wrapper) { return wrapper; }
void __cudaRegisterFatBinaryEnd() {}
void __cudaUnregisterFatBinary() {}
void __cudaInitModule() {}
int __cudaPushCallConfiguration() { return 0; }
int __cudaPopCallConfiguration() { return 0; }
}
