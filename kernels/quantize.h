// The W4A4 activation quantizer on its own.
#pragma once

#include "kernels/types.h"

namespace yue2 {

cudaError_t quantize(const QuantizerInput& input, PackedRows out, cudaStream_t stream);

}  // namespace yue2
