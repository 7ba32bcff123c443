#include "kernels/torch/call.h"

#include <torch/csrc/stable/ops.h>

#include <stdexcept>

namespace yue2 {
namespace {

std::string list(torch::headeronly::IntHeaderOnlyArrayRef values) {
  std::string text;
  for (int64_t value : values) text += (text.empty() ? "" : ", ") + std::to_string(value);
  return "[" + text + "]";
}

std::string describe(const Tensor& tensor) {
  const std::string device =
      tensor.is_cuda() ? "cuda:" + std::to_string(tensor.get_device_index()) : "no GPU";
  return torch::headeronly::toString(tensor.scalar_type()) + (" " + list(tensor.sizes())) +
         " with strides " + list(tensor.strides()) + " on " + device;
}

bool is_aligned(const Tensor& tensor, int bytes) {
  return reinterpret_cast<uintptr_t>(tensor.data_ptr()) % bytes == 0;
}

}  // namespace

Sizes with_width(const Tensor& tensor, int64_t width) {
  Sizes sizes = tensor.sizes().vec();
  sizes.back() = width;
  return sizes;
}

Call::Call(const char* op, const char* name, const Tensor& first) : op_(op), first_(first) {
  require(first.is_cuda(), name, "be on a CUDA device", first);
  require(first.dim() > 0, name, "have at least one dimension", first);
  guard_.emplace(first.get_device_index());
  // We carry our own CUDA runtime, whose current device torch may not have set yet.
  check_launch(cudaSetDevice(first.get_device_index()));
}

void Call::fail(const char* name, const std::string& what, const Tensor& found) const {
  throw std::runtime_error(std::string(op_) + ": " + name + " must " + what + ", but it is " +
                           describe(found));
}

void Call::require(bool holds, const char* name, const char* what) const {
  if (!holds) throw std::runtime_error(std::string(op_) + ": " + name + " must " + what);
}

void Call::require(bool holds, const char* name, const char* what, const Tensor& found) const {
  if (!holds) fail(name, what, found);
}

int Call::width(const char* name, const Tensor& tensor, std::initializer_list<int> widths) const {
  std::string allowed;
  for (int width : widths) {
    if (tensor.dim() > 0 && tensor.sizes().back() == width) return width;
    allowed += (allowed.empty() ? "" : " or ") + std::to_string(width);
  }
  fail(name, "have a last dimension of " + allowed, tensor);
}

int Call::count_rows(const char* name, const Tensor& tensor, int most) const {
  const int64_t rows = tensor.numel() ? tensor.numel() / tensor.sizes().back() : 0;
  if (rows < 1 || rows > most) fail(name, "have 1 to " + std::to_string(most) + " rows", tensor);
  return rows;
}

void Call::check_type(const char* name, const Tensor& tensor, Dtype dtype) const {
  require(tensor.is_cuda() && tensor.get_device_index() == first_.get_device_index(), name,
          "be on the first argument's CUDA device", tensor);
  if (tensor.scalar_type() != dtype) {
    fail(name, std::string("have dtype ") + torch::headeronly::toString(dtype), tensor);
  }
}

Rows Call::rows(const char* name, const Tensor& tensor) const {
  check_type(name, tensor, Dtype::BFloat16);
  const auto sizes = tensor.sizes(), strides = tensor.strides();
  require(strides.back() == 1, name, "have a last stride of 1", tensor);
  // Leading dimensions merge, from the innermost, into at most two strided runs.
  int64_t counts[2] = {1, 1}, steps[2] = {0, 0};
  int runs = 0;
  for (int d = int(sizes.size()) - 2; d >= 0; --d) {
    if (sizes[d] == 1) continue;
    if (runs == 0 || strides[d] != counts[runs - 1] * steps[runs - 1]) {
      require(runs < 2, name, "have rows at no more than two strides; call .contiguous()", tensor);
      steps[runs++] = strides[d];
    }
    counts[runs - 1] *= sizes[d];
  }
  require(is_aligned(tensor, 16) && steps[0] % 8 == 0 && steps[1] % 8 == 0, name,
          "have rows aligned to 16 bytes; call .clone()", tensor);
  return {static_cast<const Bf16*>(tensor.data_ptr()), int(counts[0]), steps[0], steps[1]};
}

Rows Call::rows_like(const char* name, const Tensor& tensor, const Tensor& x) const {
  if (!tensor.sizes().equals(x.sizes())) fail(name, "have shape " + list(x.sizes()), tensor);
  return rows(name, tensor);
}

void* Call::dense(const char* name, const Tensor& tensor, Dtype dtype, int64_t count,
                  int alignment) const {
  check_type(name, tensor, dtype);
  if (tensor.numel() != count) fail(name, "have " + std::to_string(count) + " elements", tensor);
  require(tensor.is_contiguous(), name, "be contiguous", tensor);
  require(is_aligned(tensor, alignment), name, "be aligned to 16 bytes; call .clone()", tensor);
  return tensor.data_ptr();
}

Tensor Call::allocate(const Sizes& sizes, Dtype dtype) const {
  return torch::stable::new_empty(first_, sizes, dtype);
}

cudaStream_t Call::stream() const {
  void* stream = nullptr;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(first_.get_device_index(), &stream));
  return static_cast<cudaStream_t>(stream);
}

void Call::check_launch(cudaError_t status) const {
  if (status == cudaSuccess) return;
  std::string message = std::string(op_) + ": " + cudaGetErrorString(status);
  if (status == cudaErrorNoKernelImageForDevice) {
    int major = 0, minor = 0;
    cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, first_.get_device_index());
    cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, first_.get_device_index());
    message += ". Install the yue2_kernels wheel for sm" + std::to_string(major * 10 + minor);
    message += ", if docs/yue2-decoding.md lists that GPU. No other is supported";
  } else if (status == cudaErrorInsufficientDriver) {
    message += ". yue2_kernels needs NVIDIA driver 580 or later";
  }
  throw std::runtime_error(message);
}

}  // namespace yue2
