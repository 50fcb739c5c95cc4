// Rows of a state in shared memory, in tiles of 16. Each warp fetches, multiplies and writes its own tiles.
#pragma once

#include "../common/tensor_copy.cuh"
#include "update.cuh"

namespace moray {

// For a stage that most passes skip: the compiler would keep all that follows from threadIdx in registers for it.
MORAY_INLINE unsigned thread_index_anew() {
  unsigned index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  return index;
}

// The rows of a run that a block holds at once.
struct Pass {
  int number, offset, first, count;

  MORAY_INLINE Pass(const RowRun& run, int number, int most)
      : number(number), offset(number * most), first(run.first + offset), count(min(most, run.count - offset)) {}

  template <typename Body>
  MORAY_INLINE void for_each_tile(Body body) const {
#pragma unroll 1
    for (int first_row = threadIdx.x / 32 * kRowGroup; first_row < count; first_row += blockDim.x / 2) body(first_row);
  }
};

// For the copy engine, which takes a row's bytes for bfloat16 values.
inline CUtensorMap describe_tiles(const Recurrence& p, const Tensor& state) {
  const int columns = p.state_size * state.dtype().bits / 16;
  return describe_slabs({static_cast<const bf16*>(p.state), columns}, state.numel() / p.state_size, columns, kRowGroup);
}

template <typename State, int N>
struct StateTiles {
  using Tile = SharedMatrix<kRowGroup>;
  static constexpr int kRowBytes = N * sizeof(State), kPieces = kRowBytes / 16, kMostWarps = 8;
  const CUtensorMap& map;
  State* stored;  // of all slots
  int slot_row;
  uint32_t barriers, tiles;

  // From `offset` in the block's shared memory to the tiles' end.
  static int end_after(int offset, int rows) {
    return ceil_div(offset + kMostWarps * sizeof(uint64_t), kSwizzleAlignment) * kSwizzleAlignment + rows * kRowBytes;
  }

  MORAY_INLINE StateTiles(const Recurrence& p, const CUtensorMap& map, int slot, const void* shared)
      : map(map),
        stored(static_cast<State*>(p.state)),
        slot_row(slot * p.heads * p.head_size),
        barriers(shared_address(shared)),
        tiles((barriers + kMostWarps * sizeof(uint64_t) + kSwizzleAlignment - 1) & ~uint32_t{kSwizzleAlignment - 1}) {
    if (!kHopper || !elect_one()) return;
    prefetch_description(map);
    landed().expect_arrivals(1);
    fence_for_async_units();
  }

  MORAY_INLINE Barrier landed() const { return {barriers + threadIdx.x / 32 * 8}; }
  MORAY_INLINE Tile tile(int first_row) const { return {tiles + first_row * kRowBytes}; }
  MORAY_INLINE void* end(int rows) const { return __cvta_shared_to_generic(tile(rows).address); }

  // The 16 bytes of that number in a row of the tile.
  MORAY_INLINE uint32_t piece(int first_row, unsigned row, unsigned number) const {
    return tile(first_row).address + number / 8 * Tile::kSlabBytes + row * Tile::kRowBytes + (number ^ row) % 8 * 16;
  }

  template <typename Move>
  MORAY_INLINE void for_each_piece(const Pass& pass, int first_row, unsigned lane, Move move) const {
    uint4* memory = reinterpret_cast<uint4*>(stored) + int64_t{slot_row + pass.first + first_row} * kPieces + lane;
#pragma unroll
    for (unsigned i = 0; i < kRowGroup * kPieces; i += 32) {
      move(piece(first_row, (i | lane) / kPieces, (i | lane) % kPieces), memory + i);
    }
  }

  // The state is read once a step, so it should leave L2 before anything else does, unless it is about to be written.
  MORAY_INLINE void request(const Pass& pass, bool will_write = false) const {
    __syncwarp();
    if constexpr (!kHopper) {
      return pass.for_each_tile([&](int first_row) {
        for_each_piece(pass, first_row, thread_index_anew() % 32,
                       [](uint32_t shared, uint4* memory) { copy_async(shared, memory); });
      });
    }
    if (!elect_one()) return;
    wait_until_sent();
    pass.for_each_tile([&](int first_row) {
#pragma unroll
      for (int column = 0; column < kRowBytes / 2; column += kSlabColumns) {
        const Tile slab{tile(first_row).at(0, column)};
        copy_slab(slab, map, slot_row + pass.first + first_row, column, landed(), !will_write);
      }
    });
    landed().arrive();
  }

  MORAY_INLINE void wait(const Pass& pass) const {
    if constexpr (kHopper) return landed().wait(pass.number & 1);
    commit_copies(), wait_for_copies<0>();
    __syncwarp();
  }

  MORAY_INLINE void store(const Pass& pass, int first_row) const {
    fence_for_async_units();  // the copy engine will read what this thread has changed
    __syncwarp();
    if constexpr (!kHopper) {
      return for_each_piece(pass, first_row, thread_index_anew() % 32,
                            [](uint32_t shared, uint4* memory) { *memory = *as_piece(shared); });
    }
    if (!elect_one()) return;
#pragma unroll
    for (int column = 0; column < kRowBytes / 2; column += kSlabColumns) {
      send_box(map, slot_row + pass.first + first_row, column, tile(first_row).at(0, column), /*read_once=*/true);
    }
  }

  static MORAY_INLINE uint4* as_piece(uint32_t address) {
    return static_cast<uint4*>(__cvta_shared_to_generic(address));
  }
};

}  // namespace moray
