// A block is 16 working warps and one that feeds them. The feeder streams the block's share of
// the weights and of the cache into a ring, without waiting for any value. The workers take a
// layer in six steps, and between two steps all blocks exchange their results through mailboxes.
//
// In a product, warp w takes column groups w, w + 16 and w + 32 of every tile, and the warps'
// sums are added in a fixed order. The residual stream stays in FP32, in the block that owns it.
#include "kernels/token.h"

#include <algorithm>

#include "kernels/blocks/mailbox.cuh"
#include "kernels/blocks/page.cuh"
#include "kernels/blocks/ring.cuh"

namespace yue2 {
namespace {

constexpr int kWarps = kHidden / kGroup;
constexpr int kWorkers = 32 * kWarps;
constexpr int kPairs = kTileRows / 2;
constexpr int kSlotBytes = kScaledPieceBytes;
// More copies at once would make the polls of mailboxes queue behind them.
constexpr int kCopiesInFlight = 2;
// Weights and cache are read once a token, so they must not push the mailboxes out of L2.
using TokenRing = Ring<kSlotBytes, kCopiesInFlight, true>;

// A product's work comes in items of 16 outputs, which are dealt out to the blocks in turn.
template <int kFirstTile, int kItemCount, int kMatrixCount, int kPartCount>
struct Product {
  static constexpr int kItems = kItemCount;
  static constexpr int kMatrices = kMatrixCount;  // Two for gate and up.
  static constexpr int kParts = kPartCount;       // Tiles that lie side by side.
  static constexpr int kTiles = kMatrices * kParts;
  static constexpr int kEnd = kFirstTile + kItems * kTiles;

  __device__ static int tile(int item, int index) {
    return kFirstTile + (index / kParts * kItems + item) * kParts + index % kParts;
  }
};
using Qkv = Product<0, 2 * kHidden / kTileRows, 1, 1>;
using Output = Product<Qkv::kEnd, kHidden / kTileRows, 1, 1>;
using GateUp = Product<Output::kEnd, kIntermediate / kTileRows, 2, 1>;
using Down = Product<GateUp::kEnd, kHidden / kTileRows, 1, kIntermediate / kHidden>;
static_assert(Down::kEnd == kLayerTiles && Output::kItems == kUnits);

template <int kRows>
struct Shared {
  // The most items of gate and up whose weights and sums a warp holds at once.
  static constexpr int kGatedAtOnce = kRows <= 4 ? 3 : 1;

  RingBarriers barriers;
  union {
    StagedRow staged[kRows];
    float sums[2 * kGatedAtOnce][kRows][kTileRows];
    Partial partial;
  } warps[kWarps + 1];  // The last is the new position's part in attention.
  alignas(16) float squares[kRows][kWarps];
  alignas(16) float angles[kRows][2][kHeadDim / 2];
  Query queries[kRows][2];
  uint2 fresh[kRows][4][32];  // The new q, q, k and v, in BF16.
  Rotation rotations[32];     // Registers are too few to hold a lane's.
  int positions[kRows];       // -1 for an idle row.
};

// Tells the compiler that a warp's lanes agree, so that it needs no code for their divergence.
__device__ int uniform(int value) { return __shfl_sync(kWholeWarp, value, 0); }

__device__ void sync_workers() { asm volatile("bar.sync 1, %0;" ::"n"(kWorkers) : "memory"); }

// The first splits are the longest, so a unit has another in each row.
__device__ int split_of(int unit, int row) { return (unit + 4 * row + row / 4 * 2) % kSplits; }

// Split s of a KV head has every 16th ring slot's worth of pages, from the s-th on.
template <bool kInt8>
struct Pages {
  static constexpr int kPerSlot = kSlotBytes / Page<kInt8>::kBytes;
  static constexpr int kSlotPositions = kPerSlot * kPagePositions;
  static constexpr int kStride = kSplits * kSlotPositions;

  __device__ static int first(int unit, int row) { return split_of(unit, row) * kSlotPositions; }

  __device__ static uint8_t* at(const Token& p, int row, int layer, int unit, int position) {
    const size_t head = (row * p.layers + layer) * kKvHeads + unit / kSplits;
    return p.cache + (head * p.capacity + position) / kPagePositions * Page<kInt8>::kBytes;
  }
};

template <WeightFormat kFormat, class P>
__device__ void feed_product(TokenRing& ring, const uint8_t* tiles) {
  constexpr int kPieces = int(kFormat);
#pragma unroll 1
  for (int item = blockIdx.x; item < P::kItems; item += gridDim.x) {
#pragma unroll 1
    for (int i = 0; i < P::kTiles * kPieces; ++i) {
      const int piece = P::tile(item, i / kPieces) * kPieces + i % kPieces;
      ring.fill(tiles + piece * kPieceBytes<kFormat>, kPieceBytes<kFormat>);
    }
  }
}

template <WeightFormat kFormat, bool kInt8>
__device__ void feed(const Token& p, const int* positions, TokenRing ring) {
  using Cache = Pages<kInt8>;
  for (int layer = 0; layer < p.layers; ++layer) {
    const uint8_t* tiles = p.tiles + size_t(layer) * kLayerTiles * kTileBytes<kFormat>;
    if (blockIdx.x == 0 && threadIdx.x == kWorkers) {
      prefetch(p.gammas + layer * kLayerGammas, kLayerGammas * sizeof(Bf16));
    }
    feed_product<kFormat, Qkv>(ring, tiles);
    for (int unit = blockIdx.x; unit < kUnits; unit += gridDim.x) {
#pragma unroll 1
      for (int row = 0; row < p.rows; ++row) {
#pragma unroll 1
        for (int first = Cache::first(unit, row); first < positions[row]; first += Cache::kStride) {
          ring.fill(Cache::at(p, row, layer, unit, first), Cache::kPerSlot * Page<kInt8>::kBytes);
        }
      }
    }
    feed_product<kFormat, Output>(ring, tiles);
    feed_product<kFormat, GateUp>(ring, tiles);
    feed_product<kFormat, Down>(ring, tiles);
  }
#if !YUE2_HOPPER_OR_LATER
  asm volatile("cp.async.wait_all;" ::: "memory");
#endif
}

// Two neighbouring outputs of one row, which one thread finishes.
struct Place {
  int row, word;  // The word's index in a mailbox.
  int own;        // Its index among this block's.
};

template <WeightFormat kFormat, int kRows, bool kInt8>
class Worker {
 public:
  __device__ Worker(const Token& p, Shared<kRows>& shared, float2* residual, TokenRing ring,
                    uint32_t tag)
      : p_(p), shared_(shared), residual_(residual), ring_(ring), mailer_{tag, p.stalled} {}

  __device__ void run() {
    for (int item = blockIdx.x, own = threadIdx.x; item < Output::kItems;
         item += gridDim.x, own += kRows * kPairs) {
      const int row = threadIdx.x / kPairs, word = item * kPairs + threadIdx.x % kPairs;
      if (row >= kRows) continue;
      const uint32_t* x = reinterpret_cast<const uint32_t*>(p_.x + row * kHidden);
      residual_[own] = widen_pair(row < p_.rows ? x[word] : 0);
      mailer_.post(p_.mail[row].layer_input + word, residual_[own]);
    }
    __syncwarp();
    for (int layer = 0; layer < p_.layers; ++layer) run_layer(layer);
  }

 private:
  __device__ void run_layer(int layer) {
    const Bf16* gammas = p_.gammas + layer * kLayerGammas;
    Mail* mail = p_.mail;
    const uint2 head_gamma = quad(gammas + 2 * kHidden + warp() / 2 % 2 * kHeadDim);
    project<Qkv, 2, true>(mail->layer_input, gammas, [&](Place at, const float2(&y)[1]) {
      mailer_.post(mail[at.row].qkv + at.word, y[0]);
    });
    for (int unit = blockIdx.x; unit < kUnits; unit += gridDim.x) attend(layer, unit, head_gamma);
    for (int unit = blockIdx.x; unit < kUnits; unit += gridDim.x) merge_splits(unit);
    sync_workers();
    project<Output, 1, false>(mail->attended, nullptr, [&](Place at, const float2(&y)[1]) {
      mailer_.post(mail[at.row].mlp_input + at.word, add_to_residual(at, y[0]));
    });
    project<GateUp, Shared<kRows>::kGatedAtOnce, true>(
        mail->mlp_input, gammas + kHidden, [&](Place at, const float2(&y)[2]) {
          mailer_.post(mail[at.row].gated + at.word,
                       float2{fast_silu(y[0].x) * y[1].x, fast_silu(y[0].y) * y[1].y});
        });
    const Mailer next = {mailer_.tag ^ 1, p_.stalled};
    project<Down, 1, false>(mail->gated, nullptr, [&](Place at, const float2(&y)[1]) {
      const float2 x = add_to_residual(at, y[0]);
      if (layer + 1 < p_.layers) return next.post(mail[at.row].layer_input + at.word, x);
      if (at.row >= p_.rows) return;
      __threadfence();
      reinterpret_cast<uint32_t*>(p_.out + at.row * kHidden)[at.word] =
          mailer_.gave_up() ? ~0u : narrow_pair(x.x, x.y);
    });
    mailer_ = next;
  }

  __device__ int warp() const { return warp_; }
  __device__ static int lane() { return threadIdx.x % 32; }
  __device__ static uint2 quad(const Bf16* values) {
    return __ldg(reinterpret_cast<const uint2*>(values) + lane());
  }

  __device__ float2 add_to_residual(Place at, float2 y) {
    float2& x = residual_[at.own];
    return x = {x.x + y.x, x.y + y.y};
  }

  // Waits for this warp's columns of every row.
  template <int kParts, bool kNormed>
  __device__ void gather(Activations (&out)[kParts], const uint32_t* box, uint2 gamma) {
    // Eight rows of three parts would not fit the registers.
    constexpr int kAtOnce = kRows <= 4 ? kParts : 1;
    const Rotation rotation = shared_.rotations[lane()];
#pragma unroll
    for (int first = 0; first < kParts; first += kAtOnce) {
      uint2 words[kAtOnce * kRows];
      mailer_.collect(words, [&](int i) {
        return box + 2 * threadIdx.x + i % kRows * (sizeof(Mail) / 4) +
               (first + i / kRows) * (kHidden / 2);
      });
#pragma unroll
      for (int i = 0; i < kAtOnce * kRows; ++i) {
        if constexpr (kNormed) {
          const float4 x = widen(words[i]);
          const float squares = lane_sum(dot(x, x));
          if (lane() == 0) shared_.squares[i][warp()] = squares;
          words[i] = narrow(x * widen(gamma));
        }
      }
#pragma unroll
      for (int part = 0; part < kAtOnce; ++part) {
        out[first + part] = distribute<kFormat, kRows>(words + part * kRows, rotation,
                                                       shared_.warps[warp()].staged);
      }
    }
  }

  __device__ Weights next_piece() {
    const Weights piece = load_weights<kFormat>(ring_.front(), warp());
    ring_.pop();
    return piece;
  }

  // 4-bit weights are in registers before the input arrives, as latency sets their pace. Wider
  // weights would not fit there, and are taken from the ring as they are needed.
  template <class P, int kAtOnce, bool kNormed, class Finish>
  __device__ void project(const uint32_t* box, const Bf16* gamma, Finish finish) {
    const uint2 own_gamma = kNormed ? quad(gamma + warp() * kGroup) : uint2{};
    constexpr bool kPreloaded = kFormat == WeightFormat::kW4A8;
    Weights weights[kAtOnce][P::kTiles] = {};
    const auto take = [&](int first, int from, int to) {
#pragma unroll
      for (int i = from; i < (kPreloaded ? to : from); ++i) {
        if (i > 0 && first + i * gridDim.x >= P::kItems) break;
#pragma unroll
        for (Weights& tile : weights[i]) tile = next_piece();
      }
    };
    constexpr int kEarly = kRows == 1 || kAtOnce < 3 ? kAtOnce : 2;  // More would spill.
    take(blockIdx.x, 0, kEarly);
    Activations activations[P::kParts];
    gather<P::kParts, kNormed>(activations, box, own_gamma);
    take(blockIdx.x, kEarly, kAtOnce);
    for (int first = blockIdx.x, own = threadIdx.x;; own += kAtOnce * kRows * kPairs) {
#pragma unroll
      for (int i = 0; i < kAtOnce * P::kMatrices; ++i) {
        if (!kPreloaded && first + i / P::kMatrices * gridDim.x >= P::kItems) break;
        float4 product = {};
#pragma unroll
        for (int step = 0; step < P::kParts * int(kFormat); ++step) {
          const int part = step / int(kFormat), tile = i % P::kMatrices * P::kParts + part;
          accumulate<kFormat>(product, kPreloaded ? weights[i / P::kMatrices][tile] : next_piece(),
                              activations[part], step % int(kFormat));
        }
        const float sums[2][2] = {{product.x, product.y}, {product.z, product.w}};
#pragma unroll
        for (int j = 0; j < (kRows == 1 ? 2 : 4); ++j) {
          // Lanes past the last row repeat the first ones, which costs less than a branch.
          const int row = (lane() % 4 * 2 + j / 2) % kRows;
          shared_.warps[warp()].sums[i][row][lane() / 4 + j % 2 * 8] = sums[j % 2][j / 2];
        }
      }
      sync_workers();
      const int pair = threadIdx.x % kPairs, row = threadIdx.x / kPairs % kRows;
      const int index = threadIdx.x / (kPairs * kRows), item = first + index * gridDim.x;
      if (index < kAtOnce && item < P::kItems) {
        const float gain = kNormed ? inverse_rms(row) : 1;
        float2 y[P::kMatrices];
#pragma unroll
        for (int m = 0; m < P::kMatrices; ++m) {
          y[m] = total(index * P::kMatrices + m, row, pair);
          y[m] = {y[m].x * gain, y[m].y * gain};
        }
        finish(Place{row, item * kPairs + pair, own}, y);
      }
      sync_workers();
      first += kAtOnce * gridDim.x;
      if (first >= P::kItems) return;
      take(first, 0, kAtOnce);
    }
  }

  __device__ float inverse_rms(int row) const {
    const float* squares = shared_.squares[row];
    return rsqrtf(
        fmaf(tree_sum(load(squares)) + tree_sum(load(squares + 8)), 1.0f / kHidden, p_.eps));
  }

  __device__ float2 total(int tile, int row, int pair) const {
    Eight low[2], high[2];
#pragma unroll
    for (int w = 0; w < kWarps; ++w) {
      const float2 part = reinterpret_cast<const float2*>(shared_.warps[w].sums[tile][row])[pair];
      low[w / 8][w % 8] = part.x, high[w / 8][w % 8] = part.y;
    }
    return {tree_sum(low[0]) + tree_sum(low[1]), tree_sum(high[0]) + tree_sum(high[1])};
  }

  // The last split has the fewest positions, so it takes the new one.
  __device__ static bool takes_new(int unit, int row) { return split_of(unit, row) == kSplits - 1; }

  // Four warps a row bring q, q, k and v through the norm and RoPE.
  __device__ void prepare_heads(int layer, int unit, uint2 gamma) {
    const int kind = warp() % 4, kv_head = unit / kSplits;
    const int head = kind < 2 ? 2 * kv_head + kind : kind * kKvHeads + kv_head;
#pragma unroll 1
    for (int row = warp() / 4; row < kRows; row += kWarps / 4) {
      if (kind >= 2 && !takes_new(unit, row)) continue;
      const float4* angles = reinterpret_cast<const float4*>(shared_.angles[row]) + lane() % 16;
      const float4 cos = angles[0], sin = angles[16] * (lane() < 16 ? -1.0f : 1.0f);
      uint2 words[1];
      mailer_.collect(words,
                      [&](int) { return p_.mail[row].qkv + head * (kHeadDim / 2) + 2 * lane(); });
      float4 x = widen(words[0]);
      if (kind < 3) {
        const float gain = rsqrtf(fmaf(lane_sum(dot(x, x)), 1.0f / kHeadDim, p_.eps));
        const auto turned = [](float v, float c, float s) {
          return fmaf(v, c, __shfl_xor_sync(kWholeWarp, v, 16) * s);
        };
        x = x * widen(gamma);
        x = float4{turned(x.x, cos.x, sin.x), turned(x.y, cos.y, sin.y), turned(x.z, cos.z, sin.z),
                   turned(x.w, cos.w, sin.w)} *
            (kind < 2 ? gain * kScoreScale : gain);
        // The rotation spreads a key's outliers before it is rounded, and keeps its products.
        if constexpr (kInt8) x = shared_.rotations[lane()](narrow(x)) * kInvSqrtGroup;
      }
      shared_.fresh[row][kind][lane()] = narrow(x);
      if (kind < 2) {
        shared_.queries[row][kind].quads[lane()] = {Page<kInt8>::pack(x.x, x.y),
                                                    Page<kInt8>::pack(x.z, x.w)};
      } else if (const int position = uniform(shared_.positions[row]); position >= 0) {
        Page<kInt8>::store(Pages<kInt8>::at(p_, row, layer, unit, position),
                           position % kPagePositions, kind == 3, x);
      }
    }
  }

  __device__ void score_new_position(int row, bool counts) {
    Partial& partial = shared_.warps[kWarps].partial;
    const auto fresh = [&](int kind) { return widen(shared_.fresh[row][kind][lane()]); };
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const float score = counts ? lane_sum(dot(fresh(h), fresh(2))) : kNoScore;
      reinterpret_cast<float4*>(partial.sums[h])[lane()] = counts ? fresh(3) : float4{};
      if (lane() == 0) partial.largest[h] = score, partial.total[h] = counts;
    }
  }

  __device__ void attend(int layer, int unit, uint2 gamma) {
    using Cache = Pages<kInt8>;
    prepare_heads(layer, unit, gamma);
    sync_workers();
#pragma unroll 1
    for (int row = 0; row < kRows; ++row) {
      if (warp() == kWarps - 1) score_new_position(row, takes_new(unit, row));
      const int length = uniform(shared_.positions[row]), page = warp() % Cache::kPerSlot;
      Softmax<kInt8> softmax;
#pragma unroll 1
      for (int first = Cache::first(unit, row), turn = 0; first < length;
           first += Cache::kStride, ++turn) {
        const uint8_t* slot = ring_.front();
        const int live = length - first - page * kPagePositions;
        if (turn % (kWarps / Cache::kPerSlot) == warp() / Cache::kPerSlot && live > 0) {
          softmax.add(slot + page * Page<kInt8>::kBytes, shared_.queries[row], live);
        }
        ring_.pop();
      }
      softmax.store(shared_.warps[warp()].partial);
      sync_workers();
      if (warp() < kHeadDim / 32) merge_warps(unit, row);
      sync_workers();
    }
  }

  // Each thread posts one pair of outputs to the unit that merges it.
  __device__ void merge_warps(int unit, int row) {
    const int head = threadIdx.x / (kHeadDim / 2), pair = threadIdx.x % (kHeadDim / 2);
    const Partial& own = shared_.warps[min(lane(), kWarps)].partial;
    // Floats order as these integers do.
    const auto ordered = [](int bits) { return bits ^ (bits >> 31 & 0x7fffffff); };
    const float largest = __int_as_float(
        ordered(__reduce_max_sync(kWholeWarp, ordered(__float_as_int(own.largest[head])))));
    const float shrink = exp2f(own.largest[head] - largest);
    const float total = lane_sum(lane() <= kWarps ? own.total[head] * shrink : 0);
    float2 sum = {};
#pragma unroll
    for (int w = 0; w <= kWarps; ++w) {
      const float weight = __shfl_sync(kWholeWarp, shrink, w);
      const float2 part =
          reinterpret_cast<const float2*>(shared_.warps[w].partial.sums[head])[pair];
      sum = {fmaf(part.x, weight, sum.x), fmaf(part.y, weight, sum.y)};
    }
    const float gain = total == 0 ? 0 : __fdividef(1, total);
    const int merger = unit / kSplits * kSplits + threadIdx.x / kPairs;
    uint32_t* box = p_.mail[row].shares[merger][split_of(unit, row)][threadIdx.x % kPairs];
    mailer_.post(box, float2{sum.x * gain, sum.y * gain});
    mailer_.post(box + 1, __float_as_uint(total == 0 ? kNoScore : largest + __log2f(total)));
  }

  // One warp a row merges 16 outputs. Each lane brings one pair of four splits.
  __device__ void merge_splits(int unit) {
    if (warp() >= kRows) return;
    Mail& mail = p_.mail[warp()];
    uint2 shares[4];
    mailer_.collect(shares, [&](int i) { return mail.shares[unit][4 * i][0] + 2 * lane(); });
    float largest = kNoScore, total = 0;
    float2 sum = {};
#pragma unroll
    for (const uint2& share : shares) largest = fmaxf(largest, __uint_as_float(share.y));
#pragma unroll
    for (int lanes = kPairs; lanes < 32; lanes *= 2) {
      largest = fmaxf(largest, __shfl_xor_sync(kWholeWarp, largest, lanes));
    }
#pragma unroll
    for (const uint2& share : shares) {
      const float weight = exp2f(__uint_as_float(share.y) - largest);
      const float2 pair = widen_pair(share.x);
      total += weight;
      sum = {fmaf(pair.x, weight, sum.x), fmaf(pair.y, weight, sum.y)};
    }
#pragma unroll
    for (int lanes = kPairs; lanes < 32; lanes *= 2) {
      total += __shfl_xor_sync(kWholeWarp, total, lanes);
      sum.x += __shfl_xor_sync(kWholeWarp, sum.x, lanes);
      sum.y += __shfl_xor_sync(kWholeWarp, sum.y, lanes);
    }
    if (lane() < kPairs) {
      mailer_.post(mail.attended + unit * kPairs + lane(),
                   float2{__fdividef(sum.x, total), __fdividef(sum.y, total)});
    }
  }

  const Token& p_;
  Shared<kRows>& shared_;
  float2* residual_;
  TokenRing ring_;
  Mailer mailer_;
  const int warp_ = uniform(threadIdx.x / 32);
};

// Dynamic shared memory holds the ring's slots, then this block's part of the residual stream.
template <WeightFormat kFormat, int kRows, bool kInt8>
__global__ void __launch_bounds__(kWorkers + 32, 1)
    token_kernel(const __grid_constant__ Token p, int slots) {
  extern __shared__ __align__(128) uint8_t dynamic[];
  __shared__ Shared<kRows> shared;
  const TokenRing ring(dynamic, slots, shared.barriers);
  if (threadIdx.x < 32) shared.rotations[threadIdx.x] = Rotation(threadIdx.x);
  if (threadIdx.x == kWorkers) ring.initialize(kWarps);
  // Only this block writes the word, so it shows how the last launch left every mailbox.
  const uint32_t tag = ~p.mail->layer_input[blockIdx.x * kPairs] & 1;
  for (int i = threadIdx.x; i < kRows * kHeadDim; i += blockDim.x) {
    const int row = i / kHeadDim, is_sine = i / (kHeadDim / 2) % 2, angle = i % (kHeadDim / 2);
    const int position =
        row < p.rows && uint64_t(p.positions[row]) < p.capacity ? p.positions[row] : -1;
    if (i % kHeadDim == 0) shared.positions[row] = position;
    shared.angles[row][is_sine][angle] =
        p.angles[(is_sine * p.capacity + max(position, 0)) * (kHeadDim / 2) + angle];
  }
  __syncthreads();
  if (uniform(threadIdx.x / 32) == kWarps) return feed<kFormat, kInt8>(p, shared.positions, ring);
  float2* residual = reinterpret_cast<float2*>(dynamic + slots * kSlotBytes);
  Worker<kFormat, kRows, kInt8>(p, shared, residual, ring, uniform(tag)).run();
}

// A cooperative launch starts only when all of its blocks fit at once, whatever else runs.
template <WeightFormat kFormat, int kRows, bool kInt8>
cudaError_t launch_token(const Token& token, int blocks, cudaStream_t stream) {
  const auto kernel = token_kernel<kFormat, kRows, kInt8>;
  int device = 0, limit = 0;
  cudaGetDevice(&device);
  cudaDeviceGetAttribute(&limit, cudaDevAttrMaxSharedMemoryPerBlockOptin, device);
  // Builds for cards with 99 KB keep to that on any card, so that one card can test them all.
  if (kSharedMemoryPercent == 100) limit = std::min(limit, 99 * 1024);
  cudaFuncAttributes attributes;
  if (const cudaError_t status = cudaFuncGetAttributes(&attributes, kernel)) return status;
  const int room = limit - int(attributes.sharedSizeBytes);
  cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, room);
  const int residual = ceil_div(Output::kItems, blocks) * kRows * kTileRows * sizeof(float);
  const int slots = std::clamp((room - residual) / kSlotBytes, 1, kMaxSlots);
  cudaLaunchAttribute cooperative = {cudaLaunchAttributeCooperative};
  cooperative.val.cooperative = 1;
  const cudaLaunchConfig_t config = {
      dim3(blocks), dim3(kWorkers + 32), size_t(slots * kSlotBytes + residual),
      stream,       &cooperative,        1};
  cudaLaunchKernelEx(&config, kernel, token, slots);
  return cudaGetLastError();
}

template <WeightFormat kFormat, bool kInt8>
cudaError_t launch_for_rows(const Token& token, int blocks, cudaStream_t stream) {
  if (token.rows == 1) return launch_token<kFormat, 1, kInt8>(token, blocks, stream);
  if (token.rows == 2) return launch_token<kFormat, 2, kInt8>(token, blocks, stream);
  if (token.rows <= 4) return launch_token<kFormat, 4, kInt8>(token, blocks, stream);
  return launch_token<kFormat, 8, kInt8>(token, blocks, stream);
}

}  // namespace

cudaError_t decode_token(const Token& token, int max_blocks, cudaStream_t stream) {
  const int blocks = std::min({max_blocks, multiprocessors(), kUnits});
  using F = WeightFormat;
  const bool int8 = token.int8_cache;
  const auto run =
      token.format == F::kBf16 ? launch_for_rows<F::kBf16, false>
      : token.format == F::kInt8
          ? (int8 ? launch_for_rows<F::kInt8, true> : launch_for_rows<F::kInt8, false>)
          : (int8 ? launch_for_rows<F::kW4A8, true> : launch_for_rows<F::kW4A8, false>);
  return run(token, blocks, stream);
}

}  // namespace yue2
