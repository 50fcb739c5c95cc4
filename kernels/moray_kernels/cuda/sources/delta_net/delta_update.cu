// Gated DeltaNet's update for one token. It may put off writing the state, for up to seven steps.
//
// The slot then keeps the steps, deltas and keys of the tokens since the last write. With S as it is stored:
//   weight[j] = exp(A * steps after j)          decay = exp(A * all steps)
//   true state = decay * S + sum weight[j] * delta[j] ⊗ k[j]
// so its product with the new k or q needs only S's, and each k[j]'s. Anything else must `settle` the state first.
#include "../recurrent/update.cuh"
#include "delta.cuh"

namespace moray {
namespace {

struct Arguments : Update {
  Strengths strengths;
  Pending<float> pending;     // null where nothing is ever put off
  int most_pending;           // 0: write now
  const PrefillRow* prefill;  // for settling, it names the slots
};

// A team of lanes takes some neighbouring rows of the state, and one of the tokens.
constexpr int kTeam = kHeadSize / 8;
static_assert(kUpdateThreads / kTeam == kDeferredSteps);

// The kept tokens, then the current one, then zeros.
template <int BlockRows>
struct Tokens {
  uint4 keys[kDeferredSteps][kTeam];
  alignas(16) float inputs[kDeferredSteps][BlockRows];  // weight[j] * delta[j]
  alignas(16) float overlaps[2][kDeferredSteps];        // weight[j] * (k[j] · k), and the same with q
  alignas(16) float weights[kDeferredSteps];
};

// With Settle there is no current token.
template <typename State, int BlockRows, bool Settle>
struct Block {
  using Share = RowShare<State, kHeadSize>;
  // After the sums over a team, each row has `kSharing` lanes with its product by k, and then as many with that by q.
  static constexpr int kRows = BlockRows / kDeferredSteps, kSharing = kTeam / (2 * kRows);
  const Arguments& p;
  Tokens<BlockRows>& tokens;
  RowRun run;
  int pending;
  Share shares[kRows];
  Octet key, query;
  float decay, deltas[kDeferredSteps - 1];  // the kept ones of my_row()

  static MORAY_INLINE int team() { return threadIdx.x / kTeam; }
  static MORAY_INLINE int lane() { return threadIdx.x % kTeam; }
  static MORAY_INLINE int my_row() { return team() * kRows + lane() / (2 * kSharing); }
  static MORAY_INLINE bool leads_row() { return lane() % (2 * kSharing) == 0; }
  MORAY_INLINE int head() const { return run.first / kHeadSize; }
  MORAY_INLINE bool appends() const { return !Settle && pending < p.most_pending; }

  MORAY_INLINE int* counts() const { return p.pending.counts(p, run); }
  MORAY_INLINE float* kept_steps() const { return p.pending.steps + p.pending.first_step(p, run.slot, head()); }
  MORAY_INLINE bf16* kept_key(int j) const { return p.pending.first_b(p, run) + j * kHeadSize; }
  MORAY_INLINE float* kept_deltas(int j) const {
    return p.pending.x + (p.pending.first_step(p, run.slot, head()) + j) * kHeadSize;
  }

  // A small batch only waits for memory, so it sends for what it needs while the kernels before are running.
  MORAY_INLINE void prefetch() const {
    if (threadIdx.x >= 32 || !elect_one()) return;
    prefetch_to_l2(p.state_row<State>(run.slot, run.first), BlockRows * kHeadSize);
    prefetch_to_l2(p.decay_rate + head()), prefetch_to_l2(p.dt_bias + head());
    if (!p.pending.count) return;
    prefetch_to_l2(counts()), prefetch_to_l2(kept_steps());
    prefetch_to_l2(kept_key(0), kDeferredSteps * kHeadSize), prefetch_to_l2(kept_deltas(0), kDeferredSteps * kHeadSize);
  }

  MORAY_INLINE void request_state() {
#pragma unroll
    for (int i = 0; i < kRows; ++i) shares[i].load(p.state_row<State>(run.slot, run.first + team() * kRows + i));
  }

  MORAY_INLINE void gather_tokens() {
    const int j = lane() % kDeferredSteps, within = run.first % kHeadSize;
    const uint4 new_key = Settle ? uint4{} : Share::load_vector(p.b(run.token, run.group));
    query = Octet::from(Settle ? uint4{} : Share::load_vector(p.c(run.token, run.group)));
    const float new_step = Settle ? 0 : p.step(run.token, head()), rate = p.decay_rate[head()];
    const uint4 own_key = team() < pending    ? Share::load_vector(kept_key(team()))
                          : team() == pending ? new_key
                                              : uint4{};
    const float step = j < pending ? kept_steps()[j] : j == pending ? new_step : 0;
#pragma unroll
    for (int i = 0; i < kDeferredSteps - 1; ++i) deltas[i] = i < pending ? kept_deltas(i)[within + my_row()] : 0;

    key = Octet::from(new_key);
    decay = expf(rate * reduce_lanes<kDeferredSteps>(step));
    const float weight = expf(rate * reduce_lanes<kDeferredSteps>(j > team() ? step : 0));
    float overlaps[2] = {Octet::from(own_key).dot(key), Octet::from(own_key).dot(query)};
    const float overlap = reduce_lanes<kTeam / 2>(scatter_sums<kTeam>(overlaps, lane()));
    tokens.keys[team()][lane()] = own_key;
    if (j == 0) tokens.overlaps[lane() / (kTeam / 2)][team()] = weight * overlap;
    if (lane() == 0) tokens.weights[team()] = weight;
    if (!appends() || team() != 0) return;
    if (within == 0 && lane() == 0) kept_steps()[pending] = new_step;
    if (blockIdx.x == 0)
      store_as(kept_key(pending) + 8 * lane(), load_as<uint4>(p.b(run.token, run.group) + 8 * lane()));
  }

  // Returns the current token's delta for my_row().
  MORAY_INLINE float emit_output(float value, float beta) const {
    float products[2 * kRows];
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const Octet state = shares[i].values();
      products[2 * i] = state.dot(key), products[2 * i + 1] = state.dot(query);
    }
    const bool by_query = lane() & kSharing;
    float product = decay * reduce_lanes<kSharing>(scatter_sums<kTeam>(products, lane()));
#pragma unroll
    for (int j = 0; j < kDeferredSteps - 1; ++j) product += tokens.overlaps[by_query][j] * deltas[j];
    const float other = __shfl_xor_sync(kAllLanes, product, kSharing);
    const float of_key = key_scale(reduce_lanes<kTeam>(key.dot(key)));
    const float of_query = query_scale(reduce_lanes<kTeam>(query.dot(query)));
    const float delta = beta * of_key * (value - of_key * product), y = other + tokens.overlaps[1][pending] * delta;
    if (leads_row()) p.y[run.token][run.first + my_row()] = __float2bfloat16(of_query * y);
    return delta;
  }

  MORAY_INLINE void write_state(float delta, int position) const {
    if (leads_row()) {
#pragma unroll
      for (int j = 0; j < kDeferredSteps - 1; ++j) tokens.inputs[j][my_row()] = tokens.weights[j] * deltas[j];
      tokens.inputs[pending][my_row()] = delta;
    }
    __syncwarp();
    Octet state[kRows];
#pragma unroll
    for (int i = 0; i < kRows; ++i) state[i] = shares[i].values().times(decay);
#pragma unroll 1
    for (int j = 0; j < pending + !Settle; ++j) {
      const Octet own_key = Octet::from(tokens.keys[j][lane()]);
#pragma unroll
      for (int i = 0; i < 8 * kRows; ++i)
        state[i / 8][i % 8] += tokens.inputs[j][team() * kRows + i / 8] * own_key[i % 8];
    }
#pragma unroll
    for (int i = 0; i < kRows; ++i) Share::store(p, state[i], run.slot, run.first + team() * kRows + i, position);
  }
};

template <typename State, int BlockRows, bool Settle>
__global__ void __launch_bounds__(kUpdateThreads, BlockRows == 16   ? 6
                                                  : BlockRows == 32 ? 5
                                                                    : 4)
    delta_update_kernel(const __grid_constant__ Arguments p) {
  __shared__ Tokens<BlockRows> tokens;
  Block<State, BlockRows, Settle> block{p, tokens, RowRun(p, BlockRows, Settle ? p.prefill : nullptr)};
  const RowRun& run = block.run;
  const int position = Settle ? p.prefill[run.token].position - 1 : p.positions[run.token];
  if (kHopper && !Settle && gridDim.z <= kSmallBatch) block.prefetch();
  begin_long_kernel();
  if (Settle ? run.slot == 0 : skip_padding(p, run.slot, run.token, run.first, BlockRows)) return;

  const bool has_log = p.pending.count && (!Settle || p.prefill[run.token].has_state);
  block.pending = has_log ? *block.counts() & (kDeferredSteps - 1) : 0;
  const bool has_work = !Settle || block.pending > 0;
  float value = 0, beta = 0;
  if (has_work) {
    block.request_state();
    if constexpr (!Settle) {
      value = __bfloat162float(p.xbc[run.token][run.first + block.my_row()]);
      beta = p.strengths.of(run.token, block.head());
    }
    block.gather_tokens();
  }
  __syncthreads();
  if (p.pending.count && threadIdx.x < BlockRows / kRowGroup) {
    block.counts()[threadIdx.x] = block.appends() ? block.pending + 1 : 0;
  }
  if (!has_work) return;
  const float delta = Settle ? 0 : block.emit_output(value, beta);
  if (!block.appends()) return block.write_state(delta, position);
  if (block.leads_row()) block.kept_deltas(block.pending)[run.first % kHeadSize + block.my_row()] = delta;
}

template <int BlockRows, bool Settle>
void run(const Arguments& p, const Tensor& state, int rows) {
  with_state_type(state, [&](auto type) {
    launch(delta_update_kernel<decltype(type), BlockRows, Settle>, RowRun::grid(p, BlockRows, rows), kUpdateThreads, 0,
           p);
  });
}

}  // namespace

// Without the pending tensors, it takes the stored state to be the true one.
void delta_update(MORAY_UPDATE_PARAMETERS, Tensor b, int block_rows, bool defers, MORAY_PENDING_PARAMETERS) {
  const Update update = describe_update(MORAY_UPDATE_ARGUMENTS);
  const Arguments p{
      update, {update, b, int(xbc.size(0))}, {update, state, MORAY_PENDING_ARGUMENTS}, defers * (kDeferredSteps - 1)};
  MORAY_REQUIRE(!defers || p.pending.count) << "deferring needs the pending tensors";
  with_constant<16, 32, 64>(block_rows, "blocks of",
                            [&](auto rows) { run<decltype(rows)::value, false>(p, state, tokens); });
}

// Writes what is pending for the rows of `prefill`.
void delta_settle(MORAY_UPDATE_PARAMETERS, Tensor b, Tensor prefill, MORAY_PENDING_PARAMETERS) {
  const Update update = describe_update(MORAY_UPDATE_ARGUMENTS);
  const Arguments p{
      update, {update, b, int(xbc.size(0))}, {update, state, MORAY_PENDING_ARGUMENTS}, 0, prefill_rows(prefill)};
  run<64, true>(p, state, prefill.size(0));
}

}  // namespace moray

MORAY_EXPORT(delta_update);
MORAY_EXPORT(delta_settle);
