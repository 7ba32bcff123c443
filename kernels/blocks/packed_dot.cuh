// Dot products with 4-bit indices into a table of 16 INT8 codes.
#pragma once

#include "kernels/blocks/int8_dot.cuh"

namespace yue2 {

// One byte permute looks up four nibbles, but in a table of only eight bytes; a nibble with its
// top bit set gives the sign of the byte instead (0 or -1). So code = plus - minus, where `plus`
// serves indices 8 to 15, `minus` serves 0 to 7, and each table is corrected for the stray sign
// from the other. The two halves go to the tensor cores apart, which saves selecting between
// them. Codes lie in [-127, 127].
class CodeTable {
 public:
  __device__ explicit CodeTable(uint4 codes)
      : minus_{minus_bytes(codes.x, codes.z), minus_bytes(codes.y, codes.w)},
        plus_{plus_bytes(codes.x, codes.z), plus_bytes(codes.y, codes.w)} {}

  __device__ uint2 minus(uint32_t nibbles) const { return look_up(minus_, nibbles); }
  __device__ uint2 plus(uint32_t nibbles) const { return look_up(plus_, nibbles ^ 0x88888888); }

  __device__ uint2 codes(uint32_t nibbles) const {
    const uint2 p = plus(nibbles), m = minus(nibbles);
    return {__vsub4(p.x, m.x), __vsub4(p.y, m.y)};
  }

 private:
  // Each works on four pairs of codes i and i + 8. Comparisons give -1 for true.
  __device__ static uint32_t minus_bytes(uint32_t low, uint32_t high) {
    const uint32_t plus_is_negative =
        __vcmplts4(high, 0) | (__vcmpeq4(high, 0) & __vcmpgts4(low, 0));
    return __vsub4(plus_is_negative, low);
  }
  __device__ static uint32_t plus_bytes(uint32_t low, uint32_t high) {
    const uint32_t minus_is_negative =
        __vcmpgts4(low, 0) | (__vcmpeq4(low, 0) & __vcmplts4(high, 0));
    return __vadd4(high, minus_is_negative);
  }

  __device__ static uint2 look_up(uint2 table, uint32_t nibbles) {
    uint2 out;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(out.x) : "r"(table.x), "r"(table.y), "r"(nibbles));
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(out.y) : "r"(table.x), "r"(table.y), "r"(nibbles >> 16));
    return out;
  }

  uint2 minus_, plus_;
};

struct PackedSums {
  TileSums plus, minus;

  // 32 columns a lane: its 16 bytes of each weight row, and its 32 activation codes.
  __device__ void add(const CodeTable& table, uint4 upper, uint4 lower, const uint4* activations) {
    const uint4 a = activations[0], b = activations[1];
    add_word(table, upper.x, lower.x, {a.x, a.y});
    add_word(table, upper.y, lower.y, {a.z, a.w});
    add_word(table, upper.z, lower.z, {b.x, b.y});
    add_word(table, upper.w, lower.w, {b.z, b.w});
  }

  __device__ int at(int half, int row) const { return plus.v[half][row] - minus.v[half][row]; }

 private:
  __device__ void add_word(const CodeTable& table, uint32_t upper, uint32_t lower, uint2 codes) {
    plus.add(table.plus(upper), table.plus(lower), codes);
    minus.add(table.minus(upper), table.minus(lower), codes);
  }
};

}  // namespace yue2
