// Exact INT8 dot products on the tensor cores: 16 weight rows by 8 activation rows a warp.
//
// Lane (g, t) = (lane / 4, lane % 4) brings weight rows g and g + 8 and activation row g, all at
// the same columns; the four lanes t bring different columns. It gets the sums of its two weight
// rows with activation rows 2t and 2t + 1.
#pragma once

#include <cstdint>

namespace yue2 {

constexpr int kTileRows = 16;

struct TileSums {
  int v[2][2] = {};  // [weight row g, g + 8][activation row 2t, 2t + 1]

  // Eight columns a lane.
  __device__ void add(uint2 upper, uint2 lower, uint2 activations) {
    asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32"
        " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+r"(v[0][0]), "+r"(v[0][1]), "+r"(v[1][0]), "+r"(v[1][1])
        : "r"(upper.x), "r"(lower.x), "r"(upper.y), "r"(lower.y), "r"(activations.x),
          "r"(activations.y));
  }
};

}  // namespace yue2
