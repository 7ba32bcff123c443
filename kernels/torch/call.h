// One call of an op: checks its arguments by name, allocates, and launches on torch's stream.
#pragma once

#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/tensor.h>

#include <initializer_list>
#include <optional>
#include <string>
#include <vector>

#include "kernels/types.h"

namespace yue2 {

using torch::stable::Tensor;
using Dtype = torch::headeronly::ScalarType;
using Sizes = std::vector<int64_t>;

// The most rows that an op without a product takes; it keeps their indices within 32 bits.
constexpr int kManyRows = 1 << 18;

// A tensor's sizes, with another last one.
Sizes with_width(const Tensor& tensor, int64_t width);

class Call {
 public:
  // `first` must be on a GPU, and sets the device for the others.
  Call(const char* op, const char* name, const Tensor& first);

  // Fails with "<op>: <name> must <what>" unless `holds`.
  void require(bool holds, const char* name, const char* what) const;
  void require(bool holds, const char* name, const char* what, const Tensor& found) const;

  // The device and the dtype.
  void check_type(const char* name, const Tensor& tensor, Dtype dtype) const;
  // The last size, which must be one of `widths`.
  int width(const char* name, const Tensor& tensor, std::initializer_list<int> widths) const;
  // The product of the other sizes, from 1 to `most`.
  int count_rows(const char* name, const Tensor& tensor, int most) const;
  // BF16 rows, which may be strided.
  Rows rows(const char* name, const Tensor& tensor) const;
  // The same, for a tensor that must have the sizes of `x`.
  Rows rows_like(const char* name, const Tensor& tensor, const Tensor& x) const;

  // A contiguous tensor of `count` elements.
  template <class T>
  T* dense(const char* name, const Tensor& tensor, int64_t count, int alignment = 16) const {
    return static_cast<T*>(dense(name, tensor, dtype_of<T>(), count, alignment));
  }

  template <class T>
  Tensor allocate(const Sizes& sizes, T*& data) const {
    Tensor tensor = allocate(sizes, dtype_of<T>());
    data = static_cast<T*>(tensor.data_ptr());
    return tensor;
  }

  cudaStream_t stream() const;
  void check_launch(cudaError_t status) const;

 private:
  template <class T>
  static constexpr Dtype dtype_of() {
    if constexpr (std::is_same_v<T, Bf16>) {
      return Dtype::BFloat16;
    } else {
      return torch::headeronly::CppTypeToScalarType<T>::value;
    }
  }

  [[noreturn]] void fail(const char* name, const std::string& what, const Tensor& found) const;
  void* dense(const char* name, const Tensor& tensor, Dtype dtype, int64_t count,
              int alignment) const;
  Tensor allocate(const Sizes& sizes, Dtype dtype) const;

  const char* op_;
  Tensor first_;
  std::optional<torch::stable::accelerator::DeviceGuard> guard_;
};

}  // namespace yue2
