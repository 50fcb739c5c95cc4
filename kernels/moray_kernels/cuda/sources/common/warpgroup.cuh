// Products by a warpgroup (four warps, 16 rows each), on any card: wgmma on Hopper, and mma.sync before it.
// On Hopper they are asynchronous, so wgmma_begin(), wgmma_commit(), wgmma_wait() and pin() go round them.
#pragma once

#include "numbers.cuh"
#include "wgmma.cuh"

namespace moray {

constexpr int kWarpgroupThreads = 128;
constexpr int kSlabColumns = 64;
constexpr int kSwizzleAlignment = 1024;

// A bfloat16 matrix in shared memory, as [slab of 64 columns][row], starting on a multiple of kSwizzleAlignment.
// The swizzle is the one that wgmma expects; it also keeps ldmatrix free of bank conflicts.
template <int RowCount>
struct SharedMatrix {
  static constexpr int kRowBytes = 2 * kSlabColumns, kSlabBytes = RowCount * kRowBytes;
  uint32_t address;

  // Of the eight elements from `column` on.
  MORAY_INLINE uint32_t at(int row, int column) const {
    return address + column / kSlabColumns * kSlabBytes + row * kRowBytes + ((column / 8 ^ row) & 7) * 16;
  }

  // The 16x16 elements from (`row`, `column`) on, as one warp's left operand.
  MORAY_INLINE void load(uint32_t (&a)[4], int row, int column, int lane) const {
    load_matrices(a, at(row + (lane & 15), column + (lane >> 4) * 8));
  }
  MORAY_INLINE void load_transposed(uint32_t (&a)[4], int row, int column, int lane) const {
    load_matrices_transposed(a, at(row + (lane >> 4) * 8 + (lane & 7), column + (lane & 8)));
  }

  // The ways back.
  MORAY_INLINE void store(const uint32_t (&a)[4], int row, int column, int lane) const {
#ifdef MORAY_HOPPER
    store_matrices(at(row + (lane & 15), column + (lane >> 4) * 8), a);
#else
#pragma unroll
    for (int i = 0; i < 4; ++i) store_shared(at(row + i % 2 * 8 + lane / 4, column + i / 2 * 8) + lane % 4 * 4, a[i]);
#endif
  }
  MORAY_INLINE void store_transposed(const uint32_t (&a)[4], int row, int column, int lane) const {
#ifdef MORAY_HOPPER
    store_matrices_transposed(at(row + (lane >> 4) * 8 + (lane & 7), column + (lane & 8)), a);
#else
    store({transposed(a[0]), transposed(a[2]), transposed(a[1]), transposed(a[3])}, row, column, lane);
#endif
  }

  // For the slab and group of eight rows that (`row`, `column`) is in. Only Transposed products use the slab's size.
  MORAY_INLINE uint64_t descriptor(int row, int column) const {
    const int offset = column / kSlabColumns * kSlabBytes + row * kRowBytes + column % kSlabColumns * 2;
    return swizzled_rows_descriptor(address / 16 + offset / 16 + (kSlabBytes / 16 << 16));
  }
};

// sums[i][j] (+)= the sum over 16 k of a[i][k] * b[row + j][column + k], for `Columns` j.
template <int Columns, bool Adds = true, int RowCount>
MORAY_INLINE void multiply_by_rows(float (*sums)[4], const uint32_t (&a)[4], SharedMatrix<RowCount> b, int row,
                                   int column) {
  if constexpr (kHopper) {
    wgmma<Columns, false, Adds>(sums, a, b.descriptor(row, column));
  } else {
#pragma unroll
    for (int i = 0; i < (Adds ? 0 : Columns / 2); ++i) sums[i / 4][i % 4] = 0;
#pragma unroll
    for (int pair = 0; pair < Columns / 16; ++pair) {
      uint32_t r[4];
      b.load(r, row + 16 * pair, column, threadIdx.x % 32);
      mma(sums[2 * pair], a, r[0], r[2]);
      mma(sums[2 * pair + 1], a, r[1], r[3]);
    }
  }
}

// sums[i][j] += the sum over 16 k of a[i][k] * b[row + k][column + j], for `Columns` j: whole slabs.
template <int Columns, int RowCount>
MORAY_INLINE void multiply_by_columns(float (*sums)[4], const uint32_t (&a)[4], SharedMatrix<RowCount> b, int row,
                                      int column) {
  if constexpr (kHopper) {
    wgmma<Columns, true>(sums, a, b.descriptor(row, column));
  } else {
#pragma unroll
    for (int pair = 0; pair < Columns / 16; ++pair) {
      uint32_t r[4];
      b.load_transposed(r, row, column + 16 * pair, threadIdx.x % 32);
      mma(sums[2 * pair], a, r[0], r[2]);
      mma(sums[2 * pair + 1], a, r[1], r[3]);
    }
  }
}

// 16 columns of sums are laid out as a left operand already, and need only be narrowed.
MORAY_INLINE void narrow_to_operand(uint32_t (&a)[4], const float (*sums)[4]) {
#pragma unroll
  for (int i = 0; i < 4; ++i) a[i] = pack(sums[i / 2][i % 2 * 2], sums[i / 2][i % 2 * 2 + 1]);
}

}  // namespace moray
