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
  bf16* pending_x;       // [slot][head][step][row]
  bf16* pending_b;       // [slot][group][step][column]
  float* pending_steps;  // [slot][head][step]
  int* pending_count;    // [slot][head][row group]; a block reads and writes only its own
  const PrefillRow* prefill;  // for settling: if it is there, it names the slots
};

// The grid is (runs of rows in a head, heads, tokens). With Settle there is no current token.
template <typename State, int N, int BlockRows, bool Settle>
__global__ void __launch_bounds__(kUpdateThreads) deferred_kernel(Arguments p) {
  using Share = RowShare<State, N>;
  constexpr int kPasses = BlockRows / Share::kRowsAtOnce;
  __shared__ uint4 all_b[kSteps][Share::kLanes];
  __shared__ __align__(16) float all_x[kSteps][BlockRows + 4];
  __shared__ float weights[kSteps], output_weights[kSteps];
  begin_long_kernel();

  const int token = blockIdx.z, head = blockIdx.y, group = p.group_of(head), first = blockIdx.x * BlockRows;
  const int rows = min(BlockRows, p.head_size - first), first_row = head * p.head_size + first;
  const int my_row = threadIdx.x / Share::kLanes, lane = threadIdx.x % Share::kLanes;
  const bool of_prefill = Settle && p.prefill;
  const int slot = of_prefill ? p.prefill[token].slot : p.slots[token];
  const int position = (of_prefill ? p.prefill[token].position : p.positions[token]) - Settle;
  if (Settle ? slot == 0 : skip_padding(p, slot, token, first_row, rows)) return;

  const int64_t slot_head = int64_t{slot} * p.heads + head;
  int* counts = p.pending_count + (slot_head * p.head_size + first) / kRowGroup;
  const int pending = of_prefill && !p.prefill[token].has_state ? 0 : *counts & (kSteps - 1);
  const int current = Settle ? -1 : pending, total = pending + !Settle;

  Share shares[kPasses];
  if (!Settle || pending) {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int row = my_row + pass * Share::kRowsAtOnce;
      if (row < rows) shares[pass].load(p.state_row<State>(slot, first_row + row));
    }
  }

  // Everything below is requested before `pending` is known, and what lies past it is then selected away.
  constexpr int kStepsEach = ceil_div(kSteps, Share::kRowsAtOnce);
  bf16* kept_b = p.pending_b + (int64_t{slot} * p.groups + group) * kSteps * N;
  uint4 b[kStepsEach], new_b{};
#pragma unroll
  for (int i = 0; i < kStepsEach; ++i) b[i] = load_as<uint4>(kept_b + (my_row + i * Share::kRowsAtOnce) % kSteps * N + 8 * lane);
  const int x_step = threadIdx.x / (BlockRows / 4), x_row = threadIdx.x % (BlockRows / 4) * 4;
  const bool moves_x = x_step < kSteps && x_row < rows;
  bf16* kept_x = p.pending_x + (slot_head * kSteps + x_step) * p.head_size + first + x_row;
  uint2 x = moves_x ? load_as<uint2>(kept_x) : uint2{}, new_x{};
  Octet steps = Octet::load(p.pending_steps + slot_head * kSteps), c{};
  float new_step = 0;
  if constexpr (!Settle) {
    new_b = Share::load_vector(p.b(token, group));
    c = Octet::from(Share::load_vector(p.c(token, group)));
    if (moves_x) new_x = load_as<uint2>(p.xbc[token] + first_row + x_row);
    new_step = p.step(token, head);
  }
  const float rate = p.decay_rate[head], skip = p.skip[head];

  // Lay out the tokens for the block, and keep the current one unless it is written now.
  const bool writes = Settle ? pending > 0 : total == kSteps;
  float all_steps = 0;
#pragma unroll
  for (int j = 0; j < kSteps; ++j) all_steps += steps[j] = j < pending ? steps[j] : j == current ? new_step : 0;
  const float decay = expf(rate * all_steps);
#pragma unroll
  for (int i = 0; i < kStepsEach; ++i) {
    const int j = my_row + i * Share::kRowsAtOnce;
    if (j >= kSteps) break;
    b[i] = j < pending ? b[i] : j == current ? new_b : uint4{};
    all_b[j][lane] = b[i];
    if (j == current && !writes && first == 0 && head % (p.heads / p.groups) == 0) store_as(kept_b + j * N + 8 * lane, new_b);
    float own = 0, later = 0;
#pragma unroll
    for (int k = 0; k < kSteps; ++k) own += k == j ? steps[k] : 0, later += k > j ? steps[k] : 0;
    const float weight = own * __expf(rate * later), overlap = reduce_lanes<Share::kLanes>(Octet::from(b[i]).dot(c));
    if (lane == 0) weights[j] = weight, output_weights[j] = weight * overlap + (j == current ? skip : 0);
  }
  if (moves_x) {
    x = x_step < pending ? x : x_step == current ? new_x : uint2{};
    if (x_step == current && !writes) store_as(kept_x, x);
    const float2 low = unpack(x.x), high = unpack(x.y);
    store_as(&all_x[x_step][x_row], float4{low.x, low.y, high.x, high.y});
  }
  __syncthreads();
  if (threadIdx.x < rows / kRowGroup) counts[threadIdx.x] = Settle || writes ? 0 : total;
  if (!Settle && !writes && first == 0 && threadIdx.x == 0) p.pending_steps[slot_head * kSteps + pending] = new_step;

  if constexpr (!Settle) {
    // Lane j of a row brings token j's part of the output.
    const float output_weight = lane < kSteps ? output_weights[lane] : 0;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int row = my_row + pass * Share::kRowsAtOnce;
      if (row >= rows) break;
      const float y = reduce_lanes<Share::kLanes>(decay * shares[pass].values().dot(c) + output_weight * all_x[lane % kSteps][row]);
      if (lane == 0) p.y[token][first_row + row] = __float2bfloat16(y);
    }
  }
  if (!writes) return;

  constexpr int kTogether = kPasses < 2 ? kPasses : 2;  // rows that share one read of each B
#pragma unroll
  for (int pass = 0; pass < kPasses; pass += kTogether) {
    const int row = my_row + pass * Share::kRowsAtOnce;
    if (row >= rows) break;
    Octet states[kTogether];
#pragma unroll
    for (int r = 0; r < kTogether; ++r) {
      states[r] = shares[pass + r].values();
#pragma unroll
      for (int i = 0; i < 8; ++i) states[r][i] *= decay;
    }
#pragma unroll 2
    for (int j = 0; j < kSteps; ++j) {
      const Octet b_j = Octet::from(all_b[j][lane]);
#pragma unroll
      for (int r = 0; r < kTogether; ++r) {
        const float input = weights[j] * all_x[j][row + r * Share::kRowsAtOnce];
#pragma unroll
        for (int i = 0; i < 8; ++i) states[r][i] += input * b_j[i];
      }
    }
#pragma unroll
    for (int r = 0; r < kTogether; ++r) {
      if (row + r * Share::kRowsAtOnce < rows) Share::store(p, states[r], slot, first_row + row + r * Share::kRowsAtOnce, position);
    }
  }
}

Arguments with_pending(const Update& update, const Tensor& state, Tensor x, Tensor b, Tensor steps, Tensor count) {
  const int64_t slots = state.size(0), heads = slots * update.heads;
  return {update,
          flat<bf16>(x, "pending_x", heads * kSteps * update.head_size, 16),
          flat<bf16>(b, "pending_b", slots * update.groups * kSteps * update.state_size, 16),
          flat<float>(steps, "pending_steps", heads * kSteps, 16),
          flat<int>(count, "pending_count", heads * update.head_size / kRowGroup)};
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
