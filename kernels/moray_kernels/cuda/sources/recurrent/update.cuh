// What the one-token updates share: their arguments, reading and rounding the state, and putting off its write.
#pragma once

#include "state.cuh"

namespace moray {

constexpr int kUpdateThreads = 128;
constexpr int kDeferredSteps = 8;
constexpr int kSmallBatch = 8;  // rows that only wait for memory, and do not fill it

struct Update : Recurrence {
  const int *slots, *positions;
  int rounds, layer, first_head;  // stochastic rounding; with 0 rounds, to nearest

  // Eight neighbouring elements, of which the first is in `row` and `column`, as a 16-bit type.
  // The random bits depend only on the layer, the element and the position, so a run can be repeated.
  template <typename State>
  MORAY_INLINE uint4 narrow(const Octet& values, int row, int column, int position) const {
    if (rounds == 0) return values.packed<State>();
    const uint32_t octet = ((first_head * head_size + row) * state_size + column) / 8;
    const uint4 noise = philox({octet, uint32_t(position), uint32_t(layer), 0}, {0x4D6F7261, 0x79535355}, rounds);
    uint4 packed;
#pragma unroll
    for (int i = 0; i < 4; ++i) (&packed.x)[i] = round_pair<State>(values[2 * i], values[2 * i + 1], (&noise.x)[i]);
    return packed;
  }

  // Adds random bits below those that are kept, and then drops them.
  template <typename State>
  static MORAY_INLINE uint32_t round_pair(float low, float high, uint32_t noise) {
    if constexpr (std::is_same_v<State, bf16>) {
      return __byte_perm(__float_as_uint(low) + (noise & 0xffff), __float_as_uint(high) + (noise >> 16), 0x7632);
    } else {
      // Scaled down, float16's subnormals are float32's, so the same 13 bits are dropped at every size.
      const auto nudge = [](float x, uint32_t bits) {
        return __uint_as_float(__float_as_uint(x * 0x1p-112f) + bits) * 0x1p112f;
      };
      uint32_t packed;
      asm("cvt.rz.f16x2.f32 %0, %1, %2;"
          : "=r"(packed)
          : "f"(nudge(high, noise >> 19)), "f"(nudge(low, (noise & 0xffff) >> 3)));
      return packed;
    }
  }
};

// N / 8 lanes share a state row, each taking eight elements, in 16-byte pieces that are contiguous across
// the lanes. So a float32 lane holds two runs of four, half a row apart.
template <typename State, int N>
struct RowShare {
  static constexpr int kLanes = N / 8;
  static constexpr int kRowsAtOnce = kUpdateThreads / kLanes;
  static constexpr bool kWide = sizeof(State) == 4;
  static constexpr int kPieces = kWide ? 2 : 1;
  uint4 pieces[kPieces];

  static MORAY_INLINE int column(int piece = 0) { return threadIdx.x % kLanes * (8 / kPieces) + piece * N / 2; }

  // The lane's eight elements of B or C.
  static MORAY_INLINE uint4 load_vector(const bf16* vector) {
    if constexpr (!kWide) return load_as<uint4>(vector + column());
    const uint2 low = load_as<uint2>(vector + column(0)), high = load_as<uint2>(vector + column(1));
    return {low.x, low.y, high.x, high.y};
  }

  MORAY_INLINE void load(const State* row) {
#pragma unroll
    for (int i = 0; i < kPieces; ++i) pieces[i] = load_streaming(row + column(i));
  }

  MORAY_INLINE Octet values() const {
    if constexpr (kWide) {
      return Octet::from(bits_as<float4>(pieces[0]), bits_as<float4>(pieces[1]));
    } else {
      return Octet::from<State>(pieces[0]);
    }
  }

  static MORAY_INLINE void store(const Update& p, const Octet& values, int slot, int row, int position) {
    State* target = p.state_row<State>(slot, row);
    if constexpr (kWide) {
      store_as(target + column(0), values.quad(0));
      store_as(target + column(1), values.quad(1));
    } else {
      store_as(target + column(), p.narrow<State>(values, row, column(), position));
    }
  }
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

// What one row of the state needs of the token.
struct RowInput {
  float decay, input, skip;

  static MORAY_INLINE RowInput of(const Update& p, int token, int row) {
    const int head = p.head_rows.divide(row);
    const float step = p.step(token, head), x = __bfloat162float(p.xbc[token][row]);
    return {expf(step * p.decay_rate[head]), step * x, p.skip[head] * x};
  }

  MORAY_INLINE Octet advance(Octet state, const Octet& b) const {
#pragma unroll
    for (int i = 0; i < 8; ++i) state[i] = decay * state[i] + input * b[i];
    return state;
  }
};

// A run of state rows within one group, so that B and C are the same throughout.
// The grid is (runs in a group, groups, tokens).
struct RowRun {
  int token, slot, group, first, count;

  // The tokens are the decode rows; or, given `prefill`, its rows.
  MORAY_INLINE RowRun(const Update& p, int longest, const PrefillRow* prefill = nullptr)
      : token(blockIdx.z), slot(prefill ? prefill[token].slot : p.slots[token]), group(blockIdx.y) {
    const int group_rows = p.group_heads.divisor * p.head_size;
    first = group * group_rows + blockIdx.x * longest;
    count = min(longest, group_rows - int(blockIdx.x) * longest);
  }

  static dim3 grid(const Update& p, int longest, int tokens) {
    return dim3(ceil_div(p.heads / p.groups * p.head_size, longest), p.groups, tokens);
  }
};

#define MORAY_PENDING_PARAMETERS \
  MaybeTensor pending_x, MaybeTensor pending_b, MaybeTensor pending_steps, MaybeTensor pending_count
#define MORAY_PENDING_ARGUMENTS pending_x, pending_b, pending_steps, pending_count

// What each slot keeps of the tokens that are not yet in its stored state.
template <typename Input>
struct Pending {
  Input* x;      // [slot][head][step][row]
  bf16* b;       // [slot][group][step][column]
  float* steps;  // [slot][head][step]
  int* count;    // [slot][head][row group]; a block reads and writes only its own

  Pending(const Recurrence& p, const Tensor& state, MORAY_PENDING_PARAMETERS) {
    const int64_t slots = state.size(0), heads = slots * p.heads;
    x = flat<Input>(pending_x, "pending_x", heads * kDeferredSteps * p.head_size, 16);
    b = flat<bf16>(pending_b, "pending_b", slots * p.groups * kDeferredSteps * p.state_size, 16);
    steps = flat<float>(pending_steps, "pending_steps", heads * kDeferredSteps, 16);
    count = flat<int>(pending_count, "pending_count", heads * p.head_size / kRowGroup, 16);
    MORAY_REQUIRE(!x == !count && !b == !count && !steps == !count) << "the pending tensors come together";
  }

  static MORAY_INLINE int64_t first_step(const Recurrence& p, int slot, int head) {
    return (int64_t{slot} * p.heads + head) * kDeferredSteps;
  }
  MORAY_INLINE bf16* first_b(const Recurrence& p, const RowRun& run) const {
    return b + (int64_t{run.slot} * p.groups + run.group) * kDeferredSteps * p.state_size;
  }
  MORAY_INLINE int* counts(const Recurrence& p, const RowRun& run) const {
    return count + (int64_t{run.slot} * p.heads * p.head_size + run.first) / kRowGroup;
  }
};

// Padding rows share slot 0. They get zeros, and cost no traffic.
MORAY_INLINE bool skip_padding(const Update& p, int slot, int token, int first_row, int rows) {
  if (slot != 0) return false;
  for (int row = threadIdx.x; row < rows; row += kUpdateThreads) p.y[token][first_row + row] = bf16{};
  return true;
}

#define MORAY_UPDATE_PARAMETERS \
  MORAY_RECURRENCE_PARAMETERS, Tensor slots, Tensor positions, int tokens, int rounds, int layer, int first_head
#define MORAY_UPDATE_ARGUMENTS MORAY_RECURRENCE_ARGUMENTS, slots, positions, tokens, rounds, layer, first_head

// Only the first `tokens` rows are decode rows.
inline Update describe_update(MORAY_UPDATE_PARAMETERS) {
  MORAY_REQUIRE(tokens <= xbc.size(0)) << "xbc has fewer rows than the batch";
  return {describe_recurrence(MORAY_RECURRENCE_ARGUMENTS),
          flat<const int>(slots, "slots", tokens),
          flat<const int>(positions, "positions", tokens),
          rounds,
          layer,
          first_head};
}

}  // namespace moray
