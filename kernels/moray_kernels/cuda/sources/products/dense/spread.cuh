// Hopper's product for one matrix and up to 128 tokens, where whole tiles would leave part of the card idle.
//
// The matrix is a row of tiles, four panels each, laid end to end by their stages. Every block takes as many of those
// stages, wherever they begin and end:
//
//   tiles    |0            |1            |2            |
//   blocks   |0   |1   |2   |3   |4   |5   |6   |7   |8|
//
// The blocks that end within a tile share the work of adding it up. The one that has its last stage only sends them
// its sums. Nobody waits before they have sent all that they owe, and then for no block over seven further on. So
// the waits end wherever eight blocks run at once.
#pragma once

#include "mailbox.cuh"
#include "stages.cuh"

namespace moray::dense::spread {

constexpr int kPanels = kMaxWarpgroups, kWarps = 4 * kPanels;
constexpr int kMostFinishers = 7;

struct Arguments : Operands {
  Letter* mailbox;  // [block][has its tile's last stage][warp][octet][lane]
  Divisor tile_stages, block_stages;
  int all_stages, all_panels;
};

// What a block has of one tile.
struct Piece {
  int tile;
  Span panels, chunks;
};

template <int StageChunks, typename Body>
MORAY_INLINE void for_each_piece(const Arguments& a, Body body) {
  const int end = min(int(blockIdx.x + 1) * a.block_stages.divisor, a.all_stages);
#pragma unroll 1
  for (int stage = blockIdx.x * a.block_stages.divisor; stage < end;) {
    const int tile = a.tile_stages.divide(stage), first = stage - tile * a.tile_stages.divisor;
    const int count = min(a.tile_stages.divisor - first, end - stage);
    body(Piece{tile,
               {tile * kPanels, min(kPanels, a.all_panels - tile * kPanels)},
               {first * StageChunks, min(count * StageChunks, a.product.chunks - first * StageChunks)}});
    stage += count;
  }
}

template <typename Format, int Tokens>
struct Multiplier {
  static constexpr int kOctets = Tokens / 8;
  using Sums = float[kOctets][4];
  const Arguments& a;
  Strip<Format, Tokens> strip;

  MORAY_INLINE Letter* letters_of(int block, bool has_last_stage) const {
    return a.mailbox + (((2 * block + has_last_stage) * kWarps + strip.index) * kOctets * 32 + strip.lane);
  }

  // The usual case where there are more tiles than blocks: this one began the tile, and the next has the rest.
  MORAY_INLINE void add_the_rest(Sums& sums) const {
    constexpr int kTogether = std::min(kOctets, 4);
    Letter* letters = letters_of(blockIdx.x + 1, true);
#pragma unroll
    for (int first = 0; first < kOctets; first += kTogether) {
      collect<kTogether>([](int) { return true; }, [&](int i) { return letters + 32 * (first + i); },
                         [&](int i) -> auto& { return sums[first + i]; });
    }
  }

  // The finishers own the tile's octets in turn, and each adds up its own in the blocks' order.
  MORAY_INLINE void finish_together(const Epilogue& epilogue, Span finishers) const {
    constexpr int kBlockLetters = 2 * kWarps * kOctets * 32;
    const int turn = blockIdx.x - finishers.first + strip.index * kOctets;
#pragma unroll 1
    for (int octet = turn % finishers.count; octet < kOctets; octet += finishers.count) {
      Letter *first = letters_of(finishers.first, false) + 32 * octet,
             *last = letters_of(finishers.first + finishers.count, true) + 32 * octet;
      float total[1][4] = {};
      collect<kMostFinishers + 1>([&](int i) { return i < finishers.count || i == kMostFinishers; },
                                  [&](int i) { return i < kMostFinishers ? first + i * kBlockLetters : last; },
                                  [&](int) -> auto& { return total[0]; });
      strip.store(total, epilogue, {8 * octet, a.product.outputs - 8 * octet});
    }
  }

  MORAY_INLINE void take(Ring<>& ring, const Piece& piece) const {
    if (strip.index / 4 >= piece.panels.count) return strip.pass(ring, piece.chunks.count);
    const Epilogue epilogue = strip.epilogue(piece.panels.first);
    Sums sums = {};
    strip.multiply(sums, ring, piece.chunks.count);

    const int first_block = a.block_stages.divide(piece.tile * a.tile_stages.divisor),
              last_block = a.block_stages.divide((piece.tile + 1) * a.tile_stages.divisor - 1);
    const int finishers = last_block - first_block;
    const bool has_last_stage = blockIdx.x == last_block;
    if (finishers == 0 || (finishers == 1 && !has_last_stage)) {
      if (finishers == 1) add_the_rest(sums);
      return strip.store(sums, epilogue, {0, a.product.outputs});
    }
    Letter* letters = letters_of(blockIdx.x, has_last_stage);
#pragma unroll
    for (int octet = 0; octet < kOctets; ++octet) Letter::send(letters + 32 * octet, sums[octet]);
    if (!has_last_stage) finish_together(epilogue, {first_block, finishers});
  }
};

constexpr bool has_loan(int tokens) { return needs_loan(tokens, kPanels); }
constexpr int threads_for(int tokens) {
  return 32 * kWarps + (has_loan(tokens) ? kWarpgroupThreads : kFetchingThreads);
}

// A block takes over half of the registers, which keeps a second off its multiprocessor.
template <typename Format, int Tokens>
__global__ void __maxnreg__(Tokens <= 32 ? 80 : kRegistersBeforeLoan) kernel(const __grid_constant__ Arguments a) {
  constexpr int kChunks = Stage<Format, Tokens>::kChunks;
  extern __shared__ __align__(kSwizzleAlignment) float4 memory[];
  __shared__ uint64_t barriers[kMaxStages][2];
  const unsigned index = same_in_warp(threadIdx.x / 32);
  Ring<> ring = Ring<>::first(memory, barriers, a.ring);
  if (threadIdx.x < a.ring.stages) {
    ring.ahead(threadIdx.x, a.ring).expect_arrivals(1, 32 * kWarps);
    fence_for_async_units();
  }
  __syncthreads();

  if (index < kWarps) {
    if constexpr (has_loan(Tokens)) claim_registers<kBorrowerRegisters>();
    const Multiplier<Format, Tokens> multiplier{a, {a, index, threadIdx.x % 32}};
    begin_long_kernel();
    for_each_piece<kChunks>(a, [&](const Piece& piece) { multiplier.take(ring, piece); });
    return;
  }
  if constexpr (has_loan(Tokens)) keep_only_registers<kLenderRegisters>();
  if (index > kWarps + 1 || !elect_one()) return;
  if (index == kWarps) {
    for_each_piece<kChunks>(
        a, [&](const Piece& piece) { fetch_weights<Format, Tokens>(a, ring, piece.panels, piece.chunks); });
  } else {
    prefetch_description(a.x);
    begin_long_kernel();
    for_each_piece<kChunks>(a, [&](const Piece& piece) { fetch_tokens<Format, Tokens>(a, ring, 0, piece.chunks); });
  }
}

// `mailbox` is int32, and all -1 between launches.
template <typename Format>
void run(MORAY_OPERAND_PARAMETERS, Tensor mailbox, int tokens, int early_stages, int multiprocessors,
         int shared_bytes) {
  const Product p = describe_product<Format>(MORAY_OPERAND_ARGUMENTS, {}, {}, {});
  MORAY_REQUIRE(p.outputs <= tokens) << "a spread tile takes all the tokens at once";
  MORAY_REQUIRE(multiprocessors > kMostFinishers) << "a spread tile needs more multiprocessors";
  const int together = stage_chunks(Format::kRecordBytes, tokens);
  const int stage_bytes = aligned_stage(together * (2 * kChunkDepth * tokens + kPanels * Format::kRecordBytes));
  const int all_panels = ceil_div(p.rows, kPanelRows), tile_stages = ceil_div(p.chunks, together);
  const int all_stages = ceil_div(all_panels, kPanels) * tile_stages;
  const int block_stages = std::max(ceil_div(all_stages, multiprocessors), ceil_div(tile_stages, kMostFinishers));
  const int blocks = ceil_div(all_stages, block_stages);
  const int stages = std::min(kMaxStages, (shared_bytes - kSwizzleAlignment) / stage_bytes);
  MORAY_REQUIRE(stages >= 3) << "three stages of this tile do not fit in shared memory";
  int* words = flat<int>(mailbox, "mailbox", int64_t{blocks} * 2 * kWarps * kStripRows * tokens, sizeof(Letter));
  Arguments arguments{Operands::of<Format>(p, {stages, stage_bytes}, p.outputs),
                      reinterpret_cast<Letter*>(words),
                      tile_stages,
                      block_stages,
                      all_stages,
                      all_panels};
  arguments.late_stages = std::max(0, stages - early_stages);
  with_constant<8, 16, 32, 64, 128>(tokens, "token tiles of", [&](auto constant) {
    launch(kernel<Format, decltype(constant)::value>, blocks, threads_for(tokens), stages * stage_bytes, arguments);
  });
}

}  // namespace moray::dense::spread
