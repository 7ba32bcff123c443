// Runs every layer of one token in one persistent kernel, on 4-bit, 8-bit or BF16 weights.
#pragma once

#include "kernels/types.h"

namespace yue2 {

constexpr int kHidden = 2048;
constexpr int kIntermediate = 6144;

// A tile is 16 weight rows by 2048 columns. It is stored as one, two or four pieces, each of which
// has an equal share of the columns of every group of 128.
enum class WeightFormat { kW4A8 = 1, kInt8 = 2, kBf16 = 4 };
constexpr int kPieceCodeBytes = 16 * kHidden / 2;
// Unless the weights are BF16, a piece ends with a BF16 scale for each row and group.
constexpr int kScaledPieceBytes = kPieceCodeBytes + 16 * (kHidden / 128) * 2;
template <WeightFormat kFormat>
constexpr int kPieceBytes = kFormat == WeightFormat::kBf16 ? kPieceCodeBytes : kScaledPieceBytes;
template <WeightFormat kFormat>
constexpr int kTileBytes = int(kFormat) * kPieceBytes<kFormat>;
// A layer's tiles: q, k, v, o, gate, up and down, whose rows are three tiles wide.
constexpr int kLayerTiles = 1536;
// A layer's norm weights: before attention, before the MLP, of q, and of k.
constexpr int kLayerGammas = 2 * kHidden + 2 * kHeadDim;

// A page is 16 positions of one KV head: keys, values and, in INT8, their largest magnitudes.
constexpr int kPagePositions = 16;
constexpr int kBf16PageBytes = 2 * kPagePositions * kHeadDim * 2;
constexpr int kInt8PageBytes = 2 * kPagePositions * (kHeadDim + 4);
constexpr int kCapacityStep = 64;

// Each KV head's positions are dealt out to this many splits, on any GPU and in any batch.
constexpr int kSplits = 16;
constexpr int kUnits = kKvHeads * kSplits;

// What the blocks tell each other about one row, two BF16 values a word.
struct Mail {
  uint32_t layer_input[kHidden / 2];
  uint32_t qkv[2 * kHidden / 2];
  uint32_t shares[kUnits][kSplits][8][2];  // Outputs, and the logarithm of their weight.
  uint32_t attended[kHidden / 2];
  uint32_t mlp_input[kHidden / 2];
  uint32_t gated[kIntermediate / 2];
};

struct Token {
  const Bf16* x;             // [rows, 2048]
  const int64_t* positions;  // [rows]. A row whose position is outside the cache is idle.
  const float* angles;       // Cosines, then sines: [2, capacity, 64].
  const uint8_t* tiles;      // [layers, kLayerTiles, kTileBytes]
  const Bf16* gammas;        // [layers, kLayerGammas]
  uint8_t* cache;            // [rows, layers, kKvHeads, pages, page bytes], finite throughout.
  Mail* mail;                // [kMaxRows]. Zeros at first, and then for this many rows alone.
  int32_t* stalled;          // Set if a block gave up waiting. `out` is NaN from then on.
  Bf16* out;                 // [rows, 2048]
  int rows, layers, capacity;
  WeightFormat format;
  bool int8_cache;  // Not with BF16 weights.
  float eps;
};

// The result's bits depend neither on the other rows nor on `max_blocks`.
cudaError_t decode_token(const Token& token, int max_blocks, cudaStream_t stream);

}  // namespace yue2
