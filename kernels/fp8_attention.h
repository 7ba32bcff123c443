// Attention without a mask on 8-bit operands, for the NAR stage: INT8 for q and the keys, and
// FP8 (E4M3) for the softmax's weights and the values.
#pragma once

#include "kernels/types.h"

namespace yue2 {

// A key tile holds the keys and values of one KV head at this many positions.
constexpr int kTileKeys = 128;
// It has a row of 128 bytes for each key, one for each dimension of the values, and eight more.
constexpr int kKeyTileBytes = (kTileKeys + kHeadDim + 8) * 128;

// Packs `keys` and `values`, both [positions, 8, 128], into `tiles`, which is
// [ceil(positions / 128), 8, kKeyTileBytes].
cudaError_t pack_key_tiles(const Bf16* keys, const Bf16* values, int positions, uint8_t* tiles,
                           cudaStream_t stream);

// Attends from `q` to every position of `tiles`. `q` and `out` are [queries, 16, 128].
cudaError_t attend_fp8(const Bf16* q, int queries, const uint8_t* tiles, int tile_count, Bf16* out,
                       cudaStream_t stream);

}  // namespace yue2
