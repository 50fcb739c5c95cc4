// SSU `deferred`: the state is read every step but written every eighth, which nearly halves the traffic.
//
// The slot keeps the steps, x and B of the tokens since the last write. With S as it is stored, and j over
// those tokens and the current one:
//   weight[j] = step[j] * exp(A * steps after j)          decay = exp(A * all steps)
//   true state = decay * S + sum weight[j] * x[j] ⊗ B[j]
//   y = decay * (S · C) + sum weight[j] * (B[j] · C) * x[j] + D * x
// Anything else that reads the state must `settle` it first.
#include "update.cuh"

namespace moray {
namespace {

constexpr int kSteps = 8;

struct Arguments : Update {
  bf16* pending_x;            // [slot][head][step][row]
  bf16* pending_b;            // [slot][group][step][column]
  float* pending_steps;       // [slot][head][step]
  int* pending_count;         // [slot][head][row group]; a block reads and writes only its own
  const PrefillRow* prefill;  // for settling: if it is there, it names the slots
};

// Adds up each of `values` over a row's lanes. At each exchange a lane passes half of its values on and
// keeps the other half, so that it ends with only one sum: that of values[lane / (Lanes / Count)].
template <int Lanes, int Count>
MORAY_INLINE float scatter_sums(float (&values)[Count], int lane) {
#pragma unroll
  for (int kept = Count / 2, distance = Lanes / 2; kept > 0; kept /= 2, distance /= 2) {
    const bool upper = lane & distance;
#pragma unroll
    for (int i = 0; i < kept; ++i) {
      const float mine = upper ? values[i + kept] : values[i], theirs = upper ? values[i] : values[i + kept];
      values[i] = mine + __shfl_xor_sync(kAllLanes, theirs, distance);
    }
  }
  return values[0];
}

// The tokens that are not yet in the stored state, as a block sees them. Places past the last hold zeros.
template <int N, int BlockRows>
struct Tokens {
  uint4 b[kSteps][N / 8];
  alignas(16) float x[BlockRows][kSteps + 4];           // padded against bank conflicts
  alignas(16) float weights[kSteps], overlaps[kSteps];  // overlaps: B[j] · C
  float decay;
};

template <typename State, int N, int BlockRows>
struct Block {
  using Share = RowShare<State, N>;
  static constexpr int kPasses = BlockRows / Share::kRowsAtOnce;
  const Arguments& p;
  Tokens<N, BlockRows>& tokens;
  int token, slot, head, first, rows;  // first: the block's first row within the head
  int pending, current;                // current: the place of this step's token, or -1 when settling
  Share shares[kPasses];
  Octet c{};

  static MORAY_INLINE int my_row(int pass) { return threadIdx.x / Share::kLanes + pass * Share::kRowsAtOnce; }
  static MORAY_INLINE int lane() { return threadIdx.x % Share::kLanes; }
  MORAY_INLINE int first_row() const { return head * p.head_size + first; }
  MORAY_INLINE int64_t slot_head() const { return int64_t{slot} * p.heads + head; }
  MORAY_INLINE bool appends() const { return current >= 0 && current < kSteps - 1; }

  MORAY_INLINE void request_state() {
    const State* source = p.state_row<State>(slot, first_row() + my_row(0));
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      shares[pass] = {};
      if (my_row(pass) < rows) shares[pass].load(source + pass * Share::kRowsAtOnce * N);
    }
  }

  // Every kept token is requested before `pending` is known, and those past it are then selected away.
  // The current token joins the kept ones, unless the state is written now.
  template <bool Settle>
  MORAY_INLINE void gather_tokens() {
    constexpr int kEach = ceil_div(kSteps, Share::kRowsAtOnce);
    const int group = p.group_of(head), x_step = threadIdx.x % kSteps, x_row = threadIdx.x / kSteps * 4;
    bf16* kept_b = p.pending_b + (int64_t{slot} * p.groups + group) * kSteps * N + 8 * lane();
    bf16* kept_x = p.pending_x + (slot_head() * kSteps + x_step) * p.head_size + first + x_row;
    uint4 b[kEach], new_b{};
#pragma unroll
    for (int i = 0; i < kEach; ++i) b[i] = load_as<uint4>(kept_b + my_row(i) % kSteps * N);
    uint2 x = x_row < rows ? load_as<uint2>(kept_x) : uint2{}, new_x{};
    if constexpr (!Settle) {
      new_b = Share::load_vector(p.b(token, group));
      c = Octet::from(Share::load_vector(p.c(token, group)));
      if (x_row < rows) new_x = load_as<uint2>(p.xbc[token] + first_row() + x_row);
    }
    if (threadIdx.x < 32) weigh_tokens<Settle>();

#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const int j = my_row(i);
      if (j >= kSteps) break;
      b[i] = j < pending ? b[i] : j == current ? new_b : uint4{};
      tokens.b[j][lane()] = b[i];
      if (j == current && appends() && first == 0 && head == group * p.group_heads.divisor) {
        store_as(kept_b + j * N, new_b);
      }
      const float overlap = reduce_lanes<Share::kLanes>(Octet::from(b[i]).dot(c));
      if (lane() == 0) tokens.overlaps[j] = overlap;
    }
    if (x_row < BlockRows) {
      x = x_step < pending ? x : x_step == current ? new_x : uint2{};
      if (x_step == current && appends() && x_row < rows) store_as(kept_x, x);
      const float2 low = unpack(x.x), high = unpack(x.y);
      tokens.x[x_row][x_step] = low.x, tokens.x[x_row + 1][x_step] = low.y;
      tokens.x[x_row + 2][x_step] = high.x, tokens.x[x_row + 3][x_step] = high.y;
    }
  }

  // One warp. Its lanes take the tokens newest first, so that a running sum gives the steps after each.
  template <bool Settle>
  MORAY_INLINE void weigh_tokens() const {
    const int j = kSteps - 1 - threadIdx.x % kSteps;
    float* kept = p.pending_steps + slot_head() * kSteps + j;
    const float old_step = *kept, new_step = Settle ? 0 : p.step(token, head), rate = p.decay_rate[head];
    const float step = j < pending ? old_step : j == current ? new_step : 0;
    const float from_here = running_sum<kSteps>(step, threadIdx.x), after = __shfl_up_sync(kAllLanes, from_here, 1);
    if (threadIdx.x >= kSteps) return;
    tokens.weights[j] = j == kSteps - 1 ? step : step * __expf(rate * after);
    if (j == 0) tokens.decay = expf(rate * from_here);
    if (j == current && appends() && first == 0) *kept = step;
  }

  MORAY_INLINE void emit_outputs() const {
    constexpr int kSharing = Share::kLanes / kPasses;  // lanes that end up with the same row
    float from_state[kPasses];
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) from_state[pass] = shares[pass].values().dot(c);
    float y = tokens.decay * scatter_sums<Share::kLanes>(from_state, lane());
    const int row = my_row(lane() / kSharing), part = lane() % kSharing;
    const float skip = p.skip[head];
#pragma unroll
    for (int i = 0; i < ceil_div(kSteps, kSharing); ++i) {
      const int j = part * ceil_div(kSteps, kSharing) + i;
      if (j < kSteps) y += (tokens.weights[j] * tokens.overlaps[j] + (j == current ? skip : 0)) * tokens.x[row][j];
    }
    y = reduce_lanes<kSharing>(y);
    if (part == 0 && row < rows) p.y[token][first_row() + row] = __float2bfloat16(y);
  }

  MORAY_INLINE void write_state(int position) {
    // Else the compiler keeps the floats that emit_outputs() made of the state, and runs out of registers.
#pragma unroll
    for (int i = 0; i < 4 * kPasses; ++i) asm volatile("" : "+r"((&shares[i / 4].pieces[0].x)[i % 4]));
    constexpr int kTogether = kPasses < 4 ? kPasses : sizeof(State) == 4 ? 2 : 4;  // rows that share one read of each B
#pragma unroll
    for (int pass = 0; pass < kPasses; pass += kTogether) {
      Octet states[kTogether];
#pragma unroll
      for (int i = 0; i < 8 * kTogether; ++i) {
        states[i / 8][i % 8] = tokens.decay * shares[pass + i / 8].values()[i % 8];
      }
#pragma unroll 1
      for (int j = 0; j < kSteps; j += 2) {
#pragma unroll
        for (int odd = 0; odd < 2; ++odd) {
          const Octet b = Octet::from(tokens.b[j + odd][lane()]);
#pragma unroll
          for (int r = 0; r < kTogether; ++r) {
            const float input = tokens.weights[j + odd] * tokens.x[my_row(pass + r)][j + odd];
#pragma unroll
            for (int i = 0; i < 8; ++i) states[r][i] += input * b[i];
          }
        }
      }
#pragma unroll
      for (int r = 0; r < kTogether; ++r) {
        if (my_row(pass + r) < rows) Share::store(p, states[r], slot, first_row() + my_row(pass + r), position);
      }
    }
  }
};

// The grid is (runs of rows in a head, heads, tokens). With Settle there is no current token.
template <typename State, int N, int BlockRows, bool Settle>
__global__ void __launch_bounds__(kUpdateThreads, sizeof(State) == 4 ? 4 : 5)
    deferred_kernel(const __grid_constant__ Arguments p) {
  __shared__ Tokens<N, BlockRows> tokens;
  const int token = blockIdx.z, first = blockIdx.x * BlockRows;
  const bool of_prefill = Settle && p.prefill;
  const int slot = of_prefill ? p.prefill[token].slot : p.slots[token];
  const int position = (of_prefill ? p.prefill[token].position : p.positions[token]) - Settle;
  Block<State, N, BlockRows> block{p, tokens, token, slot, int(blockIdx.y), first, min(BlockRows, p.head_size - first)};
  begin_long_kernel();
  if (Settle ? slot == 0 : skip_padding(p, slot, token, block.first_row(), block.rows)) return;

  int* counts = p.pending_count + (block.slot_head() * p.head_size + first) / kRowGroup;
  block.pending = of_prefill && !p.prefill[token].has_state ? 0 : *counts & (kSteps - 1);
  block.current = Settle ? -1 : block.pending;
  const bool writes = Settle ? block.pending > 0 : !block.appends();
  if (!Settle || writes) {
    block.request_state();
    block.template gather_tokens<Settle>();
  }
  __syncthreads();
  if (threadIdx.x < block.rows / kRowGroup) counts[threadIdx.x] = block.appends() ? block.pending + 1 : 0;
  if constexpr (!Settle) block.emit_outputs();
  if (writes) block.write_state(position);
}

Arguments with_pending(const Update& update, const Tensor& state, Tensor x, Tensor b, Tensor steps, Tensor count) {
  const int64_t slots = state.size(0), heads = slots * update.heads;
  return {update, flat<bf16>(x, "pending_x", heads * kSteps * update.head_size, 16),
          flat<bf16>(b, "pending_b", slots * update.groups * kSteps * update.state_size, 16),
          flat<float>(steps, "pending_steps", heads * kSteps, 16),
          flat<int>(count, "pending_count", heads * update.head_size / kRowGroup, 16)};
}

template <int N>
constexpr int kLargeBlock = N == 256 ? 32 : 64;

}  // namespace

void ssu_deferred(MORAY_UPDATE_PARAMETERS, int block_rows, Tensor x, Tensor b, Tensor steps, Tensor count) {
  const Arguments p = with_pending(describe_update(MORAY_UPDATE_ARGUMENTS), state, x, b, steps, count);
  with_state(state, [&](auto type, auto size) {
    constexpr int kSize = decltype(size)::value;
    with_constant<16, kLargeBlock<kSize>>(block_rows, "blocks of", [&](auto rows) {
      launch(deferred_kernel<decltype(type), kSize, decltype(rows)::value, false>,
             dim3(ceil_div(p.head_size, block_rows), p.heads, tokens), kUpdateThreads, 0, p);
    });
  });
}

// Writes what is pending: for the rows of `prefill` if it is given, else for the decode rows.
void settle(MORAY_UPDATE_PARAMETERS, MaybeTensor prefill, Tensor x, Tensor b, Tensor steps, Tensor count) {
  Arguments p = with_pending(describe_update(MORAY_UPDATE_ARGUMENTS), state, x, b, steps, count);
  if (prefill.has_value()) p.prefill = prefill_rows(prefill.value()), tokens = prefill.value().size(0);
  with_state(state, [&](auto type, auto size) {
    constexpr int kSize = decltype(size)::value, kRows = kLargeBlock<kSize>;
    launch(deferred_kernel<decltype(type), kSize, kRows, true>, dim3(ceil_div(p.head_size, kRows), p.heads, tokens),
           kUpdateThreads, 0, p);
  });
}

}  // namespace moray

MORAY_EXPORT(ssu_deferred);
MORAY_EXPORT(settle);
