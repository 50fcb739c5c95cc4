// What the scans and the state updates (SSU) share. The names are Mamba-2's. For each of its heads, with S of [head
// size][state size]:
//   step = softplus(dt + dt_bias)     S = exp(step * A) * S + step * x ⊗ B     y = S · C + D * x
#pragma once

#include "../common/numbers.cuh"

namespace moray {

constexpr int kRowGroup = 16;  // a head's rows come in multiples of this

struct Recurrence {
  Rows<const bf16> xbc, dt;
  Rows<bf16> y;
  void* state;  // [slot][head][row][column]
  const float *decay_rate, *skip, *dt_bias;
  int heads, head_size, groups, state_size;
  Divisor group_heads, head_rows;

  MORAY_INLINE int group_of(int head) const { return group_heads.divide(head); }
  MORAY_INLINE const bf16* b(int token, int group) const { return xbc[token] + heads * head_size + group * state_size; }
  MORAY_INLINE const bf16* c(int token, int group) const { return b(token, groups + group); }
  MORAY_INLINE float step(int token, int head) const {
    return softplus(__bfloat162float(dt[token][head]) + dt_bias[head]);
  }

  // `row` counts through all heads.
  template <typename State>
  MORAY_INLINE State* state_row(int slot, int row) const {
    return static_cast<State*>(state) + (int64_t{slot} * heads * head_size + row) * state_size;
  }
};

// Two neighbouring elements of a state; a 16-bit one is rounded to nearest.
template <typename State>
MORAY_INLINE float2 load_pair(const State* pair) {
  if constexpr (sizeof(State) == 4) {
    return load_as<float2>(pair);
  } else {
    return unpack<State>(load_as<uint32_t>(pair));
  }
}

template <typename State>
MORAY_INLINE void store_pair(State* pair, float even, float odd) {
  if constexpr (sizeof(State) == 4) {
    store_as(pair, float2{even, odd});
  } else {
    store_as(pair, pack<State>(even, odd));
  }
}

#define MORAY_RECURRENCE_PARAMETERS \
  Tensor xbc, Tensor dt, Tensor y, Tensor state, Tensor decay_rate, MaybeTensor skip, Tensor dt_bias, int groups
#define MORAY_RECURRENCE_ARGUMENTS xbc, dt, y, state, decay_rate, skip, dt_bias, groups

template <typename Body>
void with_state_type(const Tensor& state, Body body) {
  holds<float>(state) ? body(float{}) : holds<bf16>(state) ? body(bf16{}) : body(__half{});
}

// Calls `body` with a value of the state's type, and the state size as a constant.
template <typename Body>
void with_state(const Tensor& state, Body body) {
  with_state_type(state, [&](auto type) {
    with_constant<64, 128, 256>(state.size(3), "state size", [&](auto size) { body(type, size); });
  });
}

inline Recurrence describe_recurrence(MORAY_RECURRENCE_PARAMETERS) {
  MORAY_REQUIRE(state.ndim() == 4) << "the state must have shape [slots, heads, head size, state size]";
  const int tokens = xbc.size(0), heads = state.size(1), head_size = state.size(2), state_size = state.size(3);
  MORAY_REQUIRE(groups >= 1 && heads % groups == 0 && head_size % kRowGroup == 0)
      << "groups must divide the heads, and the head size must be a multiple of " << kRowGroup;
  void* data = nullptr;
  with_state_type(state, [&](auto type) { data = flat<decltype(type)>(state, "state", 0, 16); });
  return {matrix<const bf16>(xbc, "xbc", tokens, heads * head_size + 2 * groups * state_size),
          matrix<const bf16>(dt, "dt", tokens, heads, 2),
          matrix<bf16>(y, "y", tokens, heads * head_size),
          data,
          flat<const float>(decay_rate, "decay_rate", heads),
          flat<const float>(skip, "skip", heads),
          flat<const float>(dt_bias, "dt_bias", heads),
          heads,
          head_size,
          groups,
          state_size,
          heads / groups,
          head_size};
}

}  // namespace moray
