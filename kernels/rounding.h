// Rounds weights to 4 bits with error feedback (GPTQ), one group of 128 columns at a time.
#pragma once

#include "kernels/types.h"

namespace yue2 {

struct GroupRounding {
  const float* values;    // [rows, 128]
  const float* steps;     // [rows]. Code n stands for (n + 0.5) steps.
  const float* feedback;  // [128, 128], upper triangular with ones on the diagonal.
  int8_t* codes;          // [rows, 128], from -8 to 7.
  float* errors;          // [rows, 128]
  int rows;
};

// Rounds the columns in turn. Column k's error, times row k of `feedback`, is subtracted from the
// columns after it.
cudaError_t round_group(const GroupRounding& group, cudaStream_t stream);

}  // namespace yue2
