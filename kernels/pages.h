// Copies keys and values into the token kernel's paged cache, and out of it.
#pragma once

#include "kernels/token.h"

namespace yue2 {

struct PageCopy {
  uint8_t* pages;       // One row and layer of the cache: [kKvHeads, page_count, page bytes].
  Bf16 *keys, *values;  // [positions, kKvHeads, 128]
  int page_count, positions;
  bool int8_cache;
};

cudaError_t write_pages(const PageCopy& copy, cudaStream_t stream);
cudaError_t read_pages(const PageCopy& copy, cudaStream_t stream);

}  // namespace yue2
