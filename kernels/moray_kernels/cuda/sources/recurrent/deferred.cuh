// The `deferred` update, for decode rows of 1 to 16 tokens. It reads the state once, and writes it only when the row's
// position has passed a multiple of eight. It can also do the convolution before it, and the gated norm after it.
//
// Each token, logged or new, does S = decay * S + addend ⊗ B. The row needs S only in products with a few vectors, its
// probes: each new token's C, and for DeltaNet its B too. So the tensor cores find S · probe for the stored S, and
// B · probe for every token. Then a thread for each row of S carries the products through the tokens:
//   product = decay * product + addend * (B · probe)
//
// A block takes a run of rows within one group. Their state streams through it in passes, and all else that they need
// is fetched once, in wide pieces. A `Rule` is the kind of layer.
#pragma once

#include "convolution.cuh"
#include "gated_norm.cuh"
#include "probes.cuh"
#include "row_order.cuh"

namespace moray {

template <typename Rule>
struct DeferredArguments : Update {
  Rule rule;
  Log<typename Rule::Input> log;
  Convolution convolution;
  GatedNorm norm;
  int width, pass_rows, run_rows;
  bool cache_is_ready;  // no kernel that writes it can still be running
};

// What a rule is told of a new token, for one row.
struct NewToken {
  float x, decay, scalar;
  float b_squares, c_squares;
};

// Keeps the compiler from putting off an address until after the wait, where a small batch would wait for it too.
template <typename T>
MORAY_INLINE T* found_now(T* pointer) {
  asm volatile("" : "+l"(pointer));
  __builtin_assume(__isGlobal(pointer));
  return pointer;
}

template <typename Rule, typename State, int N, int Width>
struct DeferredBlock {
  static constexpr int kProbes = Rule::kProbes * Width, kFirstC = kProbes - Width;
  static constexpr int kTokens = kRound + Width;    // this round's logged ones, and the new ones
  static constexpr int kVectors = kTokens + Width;  // their B, and the new ones' C
  static constexpr int kHeadLanes = kTokens <= 16 ? 16 : 32;
  using Logged = LoggedState<Rule, State, N>;

  struct Head {
    float2 steps_and_decays[kTokens];
    float scalars[Width];
  };
  // In shared memory the slices follow it, then the log and the state, and then the norm's squares.
  struct alignas(16) Shared {
    PaddedRow<bf16, N> vectors[2 * Width];  // the new ones; the probes are the last of them
    PaddedRow<State, N> probes[kProbes];
    alignas(16) float overlaps[kVectors][kProbes];
    Head heads[kMostHeads];
    Doorbell bell;
  };
  struct Slice {
    alignas(16) bf16 inputs[kHistory + Width][kSliceRows], gates[Width][kSliceRows];
    PaddedRow<float, kSliceRows> products[kProbes];  // and then the values that the norm scales
  };
  struct RowWeights {
    float4 taps;
    float bias, norm;
  };

  const DeferredArguments<Rule>& p;
  Shared& shared;
  Slice* slices;
  RowRun run;
  int position;
  Logged state;
  NormedRows normed;
  bf16* history;

  static int shared_bytes(int x_places, int pass_rows, int run_rows) {
    return Logged::end_after(sizeof(Shared) + run_rows / kSliceRows * sizeof(Slice), x_places, pass_rows, run_rows);
  }

  MORAY_INLINE DeferredBlock(const DeferredArguments<Rule>& p, Shared& shared)
      : p(p),
        shared(shared),
        slices(reinterpret_cast<Slice*>(&shared + 1)),
        run(p, p.run_rows, nullptr, find_row(p)),
        position(p.positions[run.token]),
        state(p, p.log, run, p.run_rows, slices + unsigned(p.run_rows) / kSliceRows),
        normed(p.norm, shared.bell, state.tiles.end(p.pass_rows), p.run_rows, width()),
        history(p.convolution.of_slot(run.slot)) {}

  // Whether the slot's last step can have passed the start of a round.
  static MORAY_INLINE bool may_write(int position, int width) { return (position & (kRound - 1)) < width; }

  static MORAY_INLINE int find_row(const DeferredArguments<Rule>& p) {
    return row_for_turn(blockIdx.z, gridDim.z, [&](int row) { return may_write(p.positions[row], p.width); });
  }

  MORAY_INLINE int width() const { return Width == 1 ? 1 : p.width; }
  MORAY_INLINE int round() const { return position & -kRound; }
  MORAY_INLINE bool convolves() const { return p.convolution.history; }
  MORAY_INLINE bool norms() const { return p.norm.gate.data; }
  template <typename T>
  MORAY_INLINE Rows<T> own(Rows<T> tokens, int column) const {
    return {tokens[run.token * width()] + column, tokens.stride};
  }

  MORAY_INLINE void zero_outputs() const {
    for (int t = 0; t < width(); ++t) {
      if (state.has_octet()) store_as(own(p.y, run.first + state.octet()) [t], uint4 {});
    }
  }

  // The first threads fetch for eight rows each.
  MORAY_INLINE uint32_t in_slice(bf16 (&line)[kSliceRows]) const {
    return shared_address(line) + state.octet() / kSliceRows * sizeof(Slice) + state.octet() % kSliceRows * 2;
  }

  MORAY_INLINE void request_history() const {
    if (!state.has_octet() || !convolves()) return;
#pragma unroll
    for (int i = 0; i < kHistory; ++i) {
      const int index = p.convolution.index(position - kHistory + i, run.first + state.octet());
      copy_async(in_slice(slices->inputs[i]), history + index);
    }
  }

  // A lane for each token of each head.
  struct HeadLane {
    const DeferredBlock& block;
    int token, head;
    float rate, dt_bias, step = 0;
    const bf16* dt_source;
    const typename Rule::Scalar* scalar_source;
    bf16 dt{};
    typename Rule::Scalar scalar{};

    MORAY_INLINE bool exists() const { return head * block.p.head_size < block.run.first + block.run.count; }
    MORAY_INLINE bool is_new() const { return exists() && token >= kRound && token < kRound + block.width(); }

    MORAY_INLINE HeadLane(const DeferredBlock& block, unsigned thread)
        : block(block), token(thread % kHeadLanes), head(block.state.first_head + thread / kHeadLanes) {
      const DeferredArguments<Rule>& p = block.p;
      const int index = block.run.token * block.width() + token - kRound, own = min(head, p.heads - 1);
      rate = p.decay_rate[own], dt_bias = p.dt_bias[own];
      if (token < kRound) step = __ldcg(block.state.step_of(own, block.round() + token));
      dt_source = found_now(p.dt[index] + head), scalar_source = found_now(p.rule.scalar_of(p, index, head));
    }

    MORAY_INLINE void request_new() {
      if (is_new()) dt = *dt_source, scalar = *scalar_source;
    }

    MORAY_INLINE void share() {
      if (!exists() || token >= kTokens) return;
      Head& own = block.shared.heads[head - block.state.first_head];
      if (token >= kRound) step = softplus(float(dt) + dt_bias), own.scalars[token - kRound] = Rule::scalar(scalar);
      own.steps_and_decays[token] = {step, exp2_fast(rate * kLog2e * step)};
      if (is_new() && head * block.p.head_size >= block.run.first) {
        *block.state.step_of(head, block.position + token - kRound) = step;
      }
    }
  };

  // The last N threads take two columns each of B and C. Every block of a group convolves them, and the first keeps
  // them.
  struct Pair {
    const DeferredBlock& block;
    int number;
    Channels<Width> channels;
    const bf16* source;

    MORAY_INLINE bool is_c() const { return number >= N / 2; }
    MORAY_INLINE int column() const { return 2 * number & (N - 1); }

    MORAY_INLINE Pair(const DeferredBlock& block, int thread)
        : block(block), number(thread + N - blockDim.x), channels{block.p.convolution, block.history, block.position} {
      const DeferredArguments<Rule>& p = block.p;
      channels.channel = p.heads * p.head_size + (is_c() * p.groups + block.run.group) * N + column();
      if (number >= 0) channels.request_kept();
      source = found_now(block.own(p.xbc, channels.channel).data);
    }

    MORAY_INLINE void request_new() {
      if (number >= 0) channels.request_new({source, block.p.xbc.stride}, block.width());
    }

    MORAY_INLINE void share() const {
      if (number < 0) return;
      uint32_t values[Width];
#pragma unroll
      for (int t = 0; t < Width; ++t) {
        values[t] = channels.of_token(t);
        const int vector = is_c() * Width + t, probe = vector - (2 * Width - kProbes);
        const float2 both = unpack(values[t]);
        store_as(&block.shared.vectors[vector].values[column()], values[t]);
        if (probe >= 0) store_pair(&block.shared.probes[probe].values[column()], both.x, both.y);
      }
      if (blockIdx.x != 0) return;
      channels.keep(block.width());
#pragma unroll
      for (int t = 0; t < Width; ++t) {
        if (!is_c() && t < block.width()) store_as(block.state.b_of(block.position + t, column()), values[t]);
      }
    }
  };

  // Waits for the kernel before, and leaves the new tokens in shared memory.
  MORAY_INLINE void take_inputs(Pair& pair, HeadLane& head) const {
    const unsigned thread = thread_index_anew();
    const Rows<const bf16> x{found_now(own(p.xbc, run.first + 8 * thread).data), p.xbc.stride},
        gates{found_now(own(p.norm.gate, run.first + 8 * thread).data), p.norm.gate.stride};
    normed.wait_for_bells();
    begin_long_kernel();
    pair.request_new(), head.request_new();
#pragma unroll(Width == 1 ? 1 : 2)
    for (int t = 0; t < width() && state.has_octet(); ++t) {
      copy_async(in_slice(slices->inputs[kHistory + t]), x[t]);
      if (norms()) copy_async(in_slice(slices->gates[t]), gates[t]);
    }
    pair.share(), head.share();
    commit_copies(), wait_for_copies<0>();
    __syncthreads();
  }

  // The last warps are the likeliest to have no tile of the state.
  MORAY_INLINE void find_overlaps() const {
    const unsigned thread = thread_index_anew();
    const int first = (blockDim.x - 1 - thread) / 32 * kRowGroup;
    if (first >= kVectors) return;
    const int own = min(first + int(thread % kRowGroup), kVectors - 1);
    const uint32_t vector =
        shared_address(own < kRound ? &state.round_of(position).b[own] : &shared.vectors[own - kRound]);
    probe_rows<kProbes>([&](unsigned piece) { return vector + 16 * piece; }, shared.vectors + 2 * Width - kProbes,
                        [&](int row, int probe, float product) {
                          if (first + row < kVectors) shared.overlaps[first + row][probe] = product;
                        });
  }

  MORAY_INLINE void probe_state(const Pass& pass) const {
    pass.for_each_tile([&](int first) {
      const unsigned offset = pass.offset + first;
      float* products = slices[offset / kSliceRows].products->values + offset % kSliceRows;
      probe_rows<kProbes>([&](unsigned piece) { return state.tiles.piece(first, threadIdx.x % kRowGroup, piece); },
                          shared.probes,
                          [&](int row, int probe, float product) {
                            products[probe * sizeof(slices->products[0]) / sizeof(float) + row] = product;
                          });
    });
  }

  // A thread past the run's end repeats its last row.
  MORAY_INLINE int row_at(int offset) const { return run.first + min(offset, run.count - 1); }

  MORAY_INLINE RowWeights request_weights(int offset) const {
    const int row = row_at(offset);
    RowWeights weights{};
    if (convolves())
      weights.taps = reinterpret_cast<const float4*>(p.convolution.weight)[row], weights.bias = p.convolution.bias[row];
    if (norms()) weights.norm = p.norm.weight[Rule::norm_weight_of(row)];
    return weights;
  }

  MORAY_INLINE void carry(float (&products)[kProbes], const Head& head, int token, float input) const {
    const float2 own = head.steps_and_decays[token];
#pragma unroll
    for (int i = 0; i < kProbes; ++i) {
      products[i] = fmaf(Rule::addend(own.x, input), shared.overlaps[token][i], __fmul_rn(own.y, products[i]));
    }
  }

  // Through this round's logged tokens from position `from` on, and then the new ones.
  MORAY_INLINE void advance_row(unsigned offset, const RowWeights& weights, int from) const {
    const int lane = threadIdx.x % kSliceRows, row = row_at(offset), head_index = p.head_rows.divide(row);
    const Head& head = shared.heads[head_index - state.first_head];
    Slice& slice = slices[offset / kSliceRows];
    float products[kProbes], inputs[kHistory + Width], logged[Width], y[Width] = {};
#pragma unroll
    for (int i = 0; i < kProbes; ++i) products[i] = slice.products[i].values[lane];
#pragma unroll
    for (int i = 0; i < kHistory + Width; ++i) inputs[i] = slice.inputs[i][lane];
#pragma unroll 1
    for (int j = max(from - round(), 0); j < position - round(); ++j) {
      carry(products, head, j, state.slice_of(position, offset).x[j][lane]);
    }
#pragma unroll
    for (int t = 0; t < Width; ++t) {
      if (Width > 4 && t >= width()) break;
      const float* window = inputs + t;
      const float x = filtered(weights.taps, weights.bias, window[0], window[1], window[2], window[3]);
      const NewToken token{convolves() ? float(__float2bfloat16(x)) : window[3], head.steps_and_decays[kRound + t].y,
                           head.scalars[t], shared.overlaps[kRound + t][t], shared.overlaps[kTokens + t][kFirstC + t]};
      logged[t] = Rule::input(token, products[t]);
      carry(products, head, kRound + t, logged[t]);
      y[t] = __float2bfloat16(Rule::output(token, products[kFirstC + t]));
    }
    if (norms()) add_to_norm(slice, offset, y, weights.norm);
#pragma unroll
    for (int t = 0; t < Width; ++t) {
      if (t >= width() || offset >= run.count) break;
      if (!norms()) *own(p.y, row)[t] = y[t];
      if (convolves()) history[p.convolution.index(position + t, row)] = slice.inputs[kHistory + t][lane];
      *state.x_of(head_index, row, position + t) = logged[t];
    }
  }

  MORAY_INLINE void add_to_norm(Slice& slice, unsigned offset, const float (&y)[Width], float weight) const {
    float counted[Width];
#pragma unroll
    for (int t = 0; t < Width; ++t) {
      const float gated = y[t] * quick_silu(slice.gates[t][offset % kSliceRows]);
      counted[t] = Rule::kGatesFirst ? gated : y[t];
      slice.products[t].values[offset % kSliceRows] = gated * weight;
    }
    normed.add(offset, counted);
  }

  MORAY_INLINE void store_normed() const {
    normed.store(own(p.y, run.first), run.count, [&](unsigned token, unsigned offset) {
      return load_as<float4>(&slices[offset / kSliceRows].products[token].values[offset % kSliceRows]);
    });
  }
};

// Where the cache is ready, a block fetches it, and writes what is due, while the kernel before it is still running.
template <typename Rule, typename State, int N, int Width>
__global__ void __launch_bounds__(256, Width <= 4 ? 2 : 1)
    deferred_kernel(const __grid_constant__ DeferredArguments<Rule> p) {
  using Block = DeferredBlock<Rule, State, N, Width>;
  extern __shared__ __align__(kSwizzleAlignment) uint8_t shared[];
  const Block block(p, *reinterpret_cast<typename Block::Shared*>(shared));
  const auto& state = block.state;
  const RowRun& run = block.run;
  if (!p.cache_is_ready || run.slot == 0) begin_long_kernel();
  if (run.slot == 0) return block.zero_outputs();

  // The position alone says which tokens stay in the log, so their reads wait for no other.
  const int round = block.round(), written = state.request_written();
  Pass pass(run, 0, p.pass_rows);
  const bool may_write = Block::may_write(block.position, block.width());
  state.tiles.request(pass, may_write);
  block.normed.set_up_bell();
  state.request_round(round, round, block.position), block.request_history();
  typename Block::HeadLane head(block, threadIdx.x);
  auto weights = block.request_weights(threadIdx.x);
  typename Block::Pair pair(block, threadIdx.x);
  const int from = state.first_waiting(written, block.position);
  if (from < round) state.fetch_due(from, round);

#pragma unroll 1
  while (pass.count > 0) {
    if (from < round) state.write(pass, from, round);
    if (pass.number == 0) block.take_inputs(pair, head), block.find_overlaps();
    state.tiles.wait(pass);
    block.probe_state(pass);
    pass = Pass(run, pass.number + 1, p.pass_rows);
    if (pass.count > 0) state.tiles.request(pass, may_write);
  }
  __syncthreads();

#pragma unroll 1
  for (int offset = threadIdx.x; (offset & -kSliceRows) < run.count; offset += blockDim.x) {
    const auto next = block.request_weights(offset + blockDim.x);
    block.advance_row(offset, weights, from);
    weights = next;
  }
  if (block.norms()) block.store_normed();
  if (from < round) state.mark_written(round), wait_until_sent();
}

}  // namespace moray
