// The chunked scan for prefill. A block walks one sequence for some rows of one head, 64 tokens at a time,
// and the state never leaves its registers. With L[t] the running sum of A * step within the chunk:
//
//   y[t] = exp(L[t]) * S · C[t]                                   four state warps
//        + sum over s <= t of exp(L[t] - L[s]) * step[s] * (C[t] · B[s]) * x[s] + D * x[t]    four token warps
//   S    = exp(L[last]) * S + sum over s of exp(L[last] - L[s]) * step[s] * x[s] ⊗ B[s]       the state warps
//
// The sums that mma() leaves are already laid out as its A operand, so neither the state nor the matrix
// of token pairs is ever moved between lanes.
#include "state.cuh"

namespace moray {
namespace {

constexpr int kChunk = 64;
constexpr int kThreads = 256;
constexpr int kPad = 8;  // keeps ldmatrix's eight rows in different banks

struct Arguments : Recurrence {
  const PrefillRow* rows;
  int stages;  // 2 fetches the next chunk during this one; 1 is for cards with little shared memory
};

struct Decays {
  float log2_decay[kChunk], step[kChunk], to_end[kChunk];
};

template <int N, int BlockRows>
struct Shared {
  static constexpr int kParts = 64 / BlockRows;  // state warps that share a row, each with N / kParts columns
  struct Stage {
    bf16 b[kChunk][N + kPad], c[kChunk][N + kPad], x[kChunk][BlockRows + kPad];
  };
  Decays decays[2];
  float from_state[kParts][kChunk][BlockRows + 4];
  Stage stages[2];
};

// The block's part of the work.
struct Place {
  PrefillRow sequence;
  int head, first_row, rows;  // first_row counts through all heads
  float skip, dt_bias, decay_rate;
};

// Copies `Width` columns of a chunk's tokens; tokens past the end become zeros, and are not read.
template <int Width>
MORAY_INLINE void fetch_columns(bf16 (&target)[kChunk][Width + kPad], const bf16* first_token, uint32_t stride,
                                int tokens, int columns) {
  constexpr int kAtOnce = kThreads / (Width / 8);
  const int t = threadIdx.x / (Width / 8), column = threadIdx.x % (Width / 8) * 8;
  const bf16* source = first_token + (t * stride + min(column, columns - 8));
#pragma unroll
  for (int down = 0; down < kChunk; down += kAtOnce) {
    copy_async(shared_address(&target[t][column]) + down * sizeof(target[0]), source + uint64_t{stride} * down,
               t + down < tokens);
  }
}

template <int N, int BlockRows>
MORAY_INLINE void fetch_chunk(const Arguments& p, const Place& place, int first,
                              typename Shared<N, BlockRows>::Stage& stage) {
  const int group = p.group_of(place.head), token = place.sequence.first_token + first,
            tokens = place.sequence.length - first;
  fetch_columns<N>(stage.c, p.c(token, group), p.xbc.stride, tokens, N);
  fetch_columns<N>(stage.b, p.b(token, group), p.xbc.stride, tokens, N);
  fetch_columns<BlockRows>(stage.x, p.xbc[token] + place.first_row, p.xbc.stride, tokens, place.rows);
  commit_copies();
}

// One warp, two tokens a lane. They are read a chunk before they are needed, to hide the latency.
MORAY_INLINE bf16x2 read_dt(const Arguments& p, const Place& place, int first, int lane) {
  const auto of_token = [&](int t) {
    return p.dt[place.sequence.first_token + min(t, place.sequence.length - 1)][place.head];
  };
  return {of_token(first + 2 * lane), of_token(first + 2 * lane + 1)};
}

// Tokens past the end get step 0, and so change nothing.
MORAY_INLINE void compute_decays(const Place& place, int first, bf16x2 dt, Decays& decays, int lane) {
  float steps[2];
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const float step = softplus(__bfloat162float(i ? dt.y : dt.x) + place.dt_bias);
    steps[i] = first + 2 * lane + i < place.sequence.length ? step : 0;
  }
  const float running = running_sum(steps[0] + steps[1], lane);
  const float rate = place.decay_rate * kLog2e, total = __shfl_sync(kAllLanes, running, 31);
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const float so_far = i ? running : running - steps[1];
    decays.log2_decay[2 * lane + i] = rate * so_far;
    decays.step[2 * lane + i] = steps[i];
    decays.to_end[2 * lane + i] = steps[i] * exp2f(fminf(rate * (total - so_far), 0));
  }
}

// 16 rows of the state, or half of their columns, as sums of mma().
template <int N, int BlockRows>
struct StateWarp {
  using Memory = Shared<N, BlockRows>;
  static constexpr int kColumns = N / Memory::kParts;
  int lane, part, row, column;
  float state[kColumns / 8][4] = {};

  MORAY_INLINE StateWarp(int warp, int lane)
      : lane(lane), part(warp % Memory::kParts), row(warp / Memory::kParts * 16), column(part * kColumns) {}

  template <typename State, bool Store>
  MORAY_INLINE void exchange(const Arguments& p, const Place& place) {
    if (row >= place.rows) return;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      State* memory =
          p.state_row<State>(place.sequence.slot, place.first_row + row + lane / 4 + 8 * half) + column + lane % 4 * 2;
#pragma unroll
      for (int tile = 0; tile < kColumns / 8; ++tile) {
        float &even = state[tile][2 * half], &odd = state[tile][2 * half + 1];
        if constexpr (Store && sizeof(State) == 4) {
          store_as(memory + 8 * tile, float2{even, odd});
        } else if constexpr (Store) {
          store_as(memory + 8 * tile, pack<State>(even, odd));
        } else {
          float2 pair;
          if constexpr (sizeof(State) == 4)
            pair = load_as<float2>(memory + 8 * tile);
          else
            pair = unpack<State>(load_as<uint32_t>(memory + 8 * tile));
          even = pair.x, odd = pair.y;
        }
      }
    }
  }

  // S · C for every token of the chunk.
  MORAY_INLINE void read_out(const typename Memory::Stage& stage, Memory& memory) const {
    constexpr int kAtOnce = N == 128 && BlockRows == 64 ? 32 : 64;  // tokens; as many as the registers allow
#pragma unroll 1
    for (int first = 0; first < kChunk; first += kAtOnce) {
      float y[kAtOnce / 8][4] = {};
#pragma unroll
      for (int k = 0; k < kColumns / 16; ++k) {
        const float (&low)[4] = state[2 * k], (&high)[4] = state[2 * k + 1];
        const uint32_t a[4] = {pack(low[0], low[1]), pack(low[2], low[3]), pack(high[0], high[1]),
                               pack(high[2], high[3])};
#pragma unroll
        for (int pair = 0; pair < kAtOnce / 16; ++pair) {
          uint32_t c[4];
          load_matrices(
              c, shared_address(
                     &stage.c[first + 16 * pair + lane / 16 * 8 + lane % 8][column + 16 * k + lane / 8 % 2 * 8]));
          mma(y[2 * pair], a, c[0], c[1]);
          mma(y[2 * pair + 1], a, c[2], c[3]);
        }
      }
#pragma unroll
      for (int i = 0; i < kAtOnce / 2; ++i) {
        memory.from_state[part][first + i / 4 * 8 + lane % 4 * 2 + i % 2][row + lane / 4 + i / 2 % 2 * 8] =
            y[i / 4][i % 4];
      }
    }
  }

  MORAY_INLINE void advance(const typename Memory::Stage& stage, const Decays& decays) {
    const float decay = exp2f(decays.log2_decay[kChunk - 1]);
#pragma unroll
    for (int i = 0; i < kColumns / 2; ++i) state[i / 4][i % 4] *= decay;
#pragma unroll
    for (int first = 0; first < kChunk; first += 16) {
      uint32_t x[4];
      load_matrices_transposed(x, shared_address(&stage.x[first + lane / 16 * 8 + lane % 8][row + lane / 8 % 2 * 8]));
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float2 pair = unpack(x[i]), weight = load_as<float2>(&decays.to_end[first + i / 2 * 8 + lane % 4 * 2]);
        x[i] = pack(pair.x * weight.x, pair.y * weight.y);
      }
#pragma unroll
      for (int pair = 0; pair < kColumns / 16; ++pair) {
        uint32_t b[4];
        load_matrices_transposed(b, shared_address(&stage.b[first + lane % 16][column + 16 * pair + lane / 16 * 8]));
        mma(state[2 * pair], x, b[0], b[1]);
        mma(state[2 * pair + 1], x, b[2], b[3]);
      }
    }
  }
};

// The outputs of the chunk's tokens 16 * Index to 16 * Index + 15.
template <int N, int BlockRows, int Index>
MORAY_INLINE void emit_tokens(const Arguments& p, const Place& place, int first, const Shared<N, BlockRows>& memory,
                              const typename Shared<N, BlockRows>::Stage& stage, const Decays& decays, int lane) {
  float overlaps[2 * Index + 2][4] = {};  // C[t] · B[s]
#pragma unroll 8
  for (int k = 0; k < N; k += 16) {
    uint32_t c[4];
    load_matrices(c, shared_address(&stage.c[16 * Index + lane % 16][k + lane / 16 * 8]));
#pragma unroll
    for (int source = 0; source <= Index; ++source) {
      uint32_t b[4];
      load_matrices(b, shared_address(&stage.b[16 * source + lane / 16 * 8 + lane % 8][k + lane / 8 % 2 * 8]));
      mma(overlaps[2 * source], c, b[0], b[1]);
      mma(overlaps[2 * source + 1], c, b[2], b[3]);
    }
  }

  const int tokens[2] = {16 * Index + lane / 4, 16 * Index + lane / 4 + 8};
  const float log2_decay[2] = {decays.log2_decay[tokens[0]], decays.log2_decay[tokens[1]]};
  float y[BlockRows / 8][4] = {};
#pragma unroll
  for (int source = 0; source <= Index; ++source) {
    uint32_t a[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int half = i % 2, s = 16 * source + i / 2 * 8 + lane % 4 * 2;
      const float2 earlier = load_as<float2>(&decays.log2_decay[s]), step = load_as<float2>(&decays.step[s]);
      const float* overlap = overlaps[2 * source + i / 2] + 2 * half;
      const float even = overlap[0] * step.x * exp2_fast(log2_decay[half] - earlier.x);
      const float odd = overlap[1] * step.y * exp2_fast(log2_decay[half] - earlier.y);
      a[i] = source < Index ? pack(even, odd) : pack(s <= tokens[half] ? even : 0, s < tokens[half] ? odd : 0);
    }
#pragma unroll
    for (int pair = 0; pair < BlockRows / 16; ++pair) {
      uint32_t x[4];
      load_matrices_transposed(x, shared_address(&stage.x[16 * source + lane % 16][16 * pair + lane / 16 * 8]));
      mma(y[2 * pair], a, x[0], x[1]);
      mma(y[2 * pair + 1], a, x[2], x[3]);
    }
  }

  wait_for_signal(kThreads);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int t = tokens[half];
    if (first + t >= place.sequence.length) break;
    const float decay = exp2_fast(log2_decay[half]);
    bf16* out = p.y[place.sequence.first_token + first + t] + place.first_row;
#pragma unroll
    for (int tile = 0; tile < BlockRows / 8; ++tile) {
      const int row = 8 * tile + lane % 4 * 2;
      const float2 x = unpack(load_as<uint32_t>(&stage.x[t][row]));
      float even = y[tile][2 * half] + place.skip * x.x, odd = y[tile][2 * half + 1] + place.skip * x.y;
#pragma unroll
      for (int part = 0; part < Shared<N, BlockRows>::kParts; ++part) {
        const float2 earlier = load_as<float2>(&memory.from_state[part][t][row]);
        even += decay * earlier.x, odd += decay * earlier.y;
      }
      if (row < place.rows) store_as(out + row, pack(even, odd));
    }
  }
}

// Both kinds of warp run this loop, and meet at its barriers.
template <int N, int BlockRows, typename Work>
MORAY_INLINE void for_each_chunk(const Arguments& p, const Place& place, Shared<N, BlockRows>& memory, Work work) {
  for (int first = 0, parity = 0; first < place.sequence.length; first += kChunk, parity ^= 1) {
    const bool more = first + kChunk < place.sequence.length;
    wait_for_copies<0>();
    meet_block(kThreads);
    if (more && p.stages == 2) fetch_chunk<N, BlockRows>(p, place, first + kChunk, memory.stages[parity ^ 1]);
    work(first, memory.stages[p.stages == 2 ? parity : 0], parity);
    if (more && p.stages == 1) {
      meet_block(kThreads);
      fetch_chunk<N, BlockRows>(p, place, first + kChunk, memory.stages[0]);
    }
  }
  meet_block(kThreads);  // no warp leaves while others still count on it at a barrier
}

template <typename State, int N, int BlockRows>
__global__ void __launch_bounds__(kThreads, N == 256 || BlockRows == 32 ? 1 : 2) scan_kernel(Arguments p) {
  extern __shared__ __align__(16) uint8_t bytes[];
  auto& memory = *reinterpret_cast<Shared<N, BlockRows>*>(bytes);
  begin_long_kernel();
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, offset = blockIdx.x * BlockRows;
  const Place place{p.rows[blockIdx.z],
                    int(blockIdx.y),
                    int(blockIdx.y) * p.head_size + offset,
                    min(BlockRows, p.head_size - offset),
                    p.skip[blockIdx.y],
                    p.dt_bias[blockIdx.y],
                    p.decay_rate[blockIdx.y]};
  fetch_chunk<N, BlockRows>(p, place, 0, memory.stages[0]);

  if (warp < 4) {
    StateWarp<N, BlockRows> mine(warp, lane);
    if (place.sequence.has_state) mine.template exchange<State, false>(p, place);
    for_each_chunk(p, place, memory, [&](int, const auto& stage, int parity) {
      mine.read_out(stage, memory);
      signal_block(kThreads);
      mine.advance(stage, memory.decays[parity]);
    });
    mine.template exchange<State, true>(p, place);
  } else {
    // The first token warp has the fewest pairs of tokens, so it also prepares the next chunk's decays.
    bf16x2 dt = read_dt(p, place, kChunk, lane);
    if (warp == 4) compute_decays(place, 0, read_dt(p, place, 0, lane), memory.decays[0], lane);
    for_each_chunk(p, place, memory, [&](int first, const auto& stage, int parity) {
      const Decays& decays = memory.decays[parity];
      if (warp == 4) {
        compute_decays(place, first + kChunk, dt, memory.decays[parity ^ 1], lane);
        dt = read_dt(p, place, first + 2 * kChunk, lane);
        emit_tokens<N, BlockRows, 0>(p, place, first, memory, stage, decays, lane);
      } else if (warp == 5) {
        emit_tokens<N, BlockRows, 1>(p, place, first, memory, stage, decays, lane);
      } else if (warp == 6) {
        emit_tokens<N, BlockRows, 2>(p, place, first, memory, stage, decays, lane);
      } else {
        emit_tokens<N, BlockRows, 3>(p, place, first, memory, stage, decays, lane);
      }
    });
  }
}

template <typename State, int N, int BlockRows>
void launch_scan(Arguments p, int sequences, int shared_limit) {
  using Memory = Shared<N, BlockRows>;
  p.stages = sizeof(Memory) <= shared_limit ? 2 : 1;
  launch(scan_kernel<State, N, BlockRows>, dim3(ceil_div(p.head_size, BlockRows), p.heads, sequences), kThreads,
         sizeof(Memory) - (2 - p.stages) * sizeof(typename Memory::Stage), p);
}

}  // namespace

// `narrow` asks for blocks of 32 rows, and so more of them, where the state size leaves a choice.
void scan(MORAY_RECURRENCE_PARAMETERS, Tensor prefill, bool narrow, int shared_limit) {
  const Arguments p{describe_recurrence(MORAY_RECURRENCE_ARGUMENTS), prefill_rows(prefill)};
  const int sequences = prefill.size(0);
  with_state_type(state, [&](auto type) {
    with_constant<64, 128, 256>(p.state_size, "state size", [&](auto size) {
      constexpr int kSize = decltype(size)::value;
      if (narrow) return launch_scan<decltype(type), kSize, kSize == 64 ? 64 : 32>(p, sequences, shared_limit);
      launch_scan<decltype(type), kSize, 64>(p, sequences, shared_limit);
    });
  });
}

}  // namespace moray

MORAY_EXPORT(scan);
