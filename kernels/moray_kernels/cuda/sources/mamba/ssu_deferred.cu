// SSU `deferred`: the state is read every step but written every eighth, which nearly halves the traffic.
//
// The slot keeps the steps, x and B of the tokens since the last write. With S as it is stored, and j over
// those tokens and the current one:
//   weight[j] = step[j] * exp(A * steps after j)          decay = exp(A * all steps)
//   true state = decay * S + sum weight[j] * x[j] ⊗ B[j]
//   y = decay * (S · C) + sum weight[j] * (B[j] · C) * x[j] + D * x
// Anything else that reads the state must `settle` it first.
#include "../recurrent/update.cuh"

namespace moray {
namespace {

constexpr int kSteps = kDeferredSteps;

struct Arguments : Update {
  Pending<bf16> pending;
  const PrefillRow* prefill;  // for settling: if it is there, it names the slots
};

// A team of eight lanes shares some neighbouring rows, and reads them a line (a piece for each lane) at a time.
template <typename State, int N, int BlockRows>
struct Layout {
  static constexpr int kTeam = 8, kRows = BlockRows / (kUpdateThreads / kTeam);
  static constexpr int kPiece = 16 / sizeof(State), kLine = kTeam * kPiece, kLines = N / kLine;
  static_assert(kRows >= 2 && kRows <= 8);

  // A line's B is stored as [pair within a piece][lane], as mma() leaves the increments.
  static MORAY_INLINE int word_of(int column) {
    return column / kLine * (kLine / 2) + column % kPiece / 2 * kTeam + column % kLine / kPiece;
  }
};

// The tokens that are not yet in the stored state, as a block sees them. Places past the last hold zeros.
template <int N, int BlockRows>
struct Tokens {
  alignas(16) uint32_t b[kSteps][N / 2 + 4];        // both padded against bank conflicts
  alignas(16) float inputs[kSteps][BlockRows + 4];  // weight[j] * x[j]
  alignas(16) float c[N], skipped[BlockRows];       // skipped: D * x
  alignas(16) float overlaps[kSteps];               // B[j] · C
  float decays[BlockRows / 8];
};

template <typename State, int N, int BlockRows>
struct Block : Layout<State, N, BlockRows> {
  using Base = Layout<State, N, BlockRows>;
  using Base::kLine, Base::kLines, Base::kPiece, Base::kRows, Base::kTeam;
  const Arguments& p;
  Tokens<N, BlockRows>& tokens;
  RowRun run;
  int pending, current;  // current: the place of this step's token, or -1 when settling
  uint4 pieces[kRows][kLines];

  static MORAY_INLINE int lane() { return threadIdx.x % kTeam; }
  static MORAY_INLINE int my_row() { return threadIdx.x / kTeam * kRows; }
  MORAY_INLINE bool appends() const { return current >= 0 && current < kSteps - 1; }

  // A float32 piece fills only the first half.
  MORAY_INLINE Octet values(int row, int line) const {
    if constexpr (kPiece == 4) {
      return Octet::from(bits_as<float4>(pieces[row][line]), {});
    } else {
      return Octet::from<State>(pieces[row][line]);
    }
  }

  // Teams past the run's end read its first rows again, which costs less than branches.
  MORAY_INLINE State* first_piece() const {
    return p.state_row<State>(run.slot, run.first + (my_row() < run.count ? my_row() : 0)) + lane() * kPiece;
  }

  // A small batch only waits for memory, so it sends for what it needs while the kernels before are running.
  MORAY_INLINE void prefetch(const int* counts) const {
    if (threadIdx.x < kUpdateThreads - 32 || !elect_one()) return;
    const int head = p.head_rows.divide(run.first), heads = p.head_rows.divide(run.first + run.count - 1) + 1 - head;
    const int64_t first_step = p.pending.first_step(p, run.slot, head);
    prefetch_to_l2(p.state_row<State>(run.slot, run.first), run.count * N);
    prefetch_to_l2(p.pending.first_b(p, run), kSteps * N);
    prefetch_to_l2(p.pending.x + first_step * p.head_size, heads * kSteps * p.head_size);
    prefetch_to_l2(counts), prefetch_to_l2(p.pending.steps + first_step);
    prefetch_to_l2(p.decay_rate + head), prefetch_to_l2(p.skip + head), prefetch_to_l2(p.dt_bias + head);
  }

  MORAY_INLINE void request_state() {
    const State* source = first_piece();
#pragma unroll
    for (int i = 0; i < kRows * kLines; ++i) pieces[i / kLines][i % kLines] = load_streaming(source + i * kLine);
  }

  // Every kept token is requested before `pending` is known, and those past it are then selected away.
  // The current token joins the kept ones, unless the state is written now: so the last place is never kept.
  template <bool Settle>
  MORAY_INLINE void gather_tokens() {
    constexpr int kLanes = N / 8, kAtOnce = kUpdateThreads / kLanes, kEach = ceil_div(kSteps, kAtOnce);
    const int column = threadIdx.x % kLanes * 8, first = threadIdx.x / kLanes;
    bf16* kept = p.pending.first_b(p, run) + column;
    uint4 b[kEach], fresh{}, c{};
#pragma unroll
    for (int i = 0; i < kEach; ++i) b[i] = load_as<uint4>(kept + min(first + i * kAtOnce, kSteps - 2) * N);
    if constexpr (!Settle) {
      fresh = load_as<uint4>(p.b(run.token, run.group) + column);
      c = load_as<uint4>(p.c(run.token, run.group) + column);
    }
    if (threadIdx.x < BlockRows) weigh_inputs<Settle>();

    if (first == 0) Octet::from(c).store(&tokens.c[column]);
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const int j = first + i * kAtOnce;
      if (j >= kSteps) break;
      b[i] = j < pending ? b[i] : j == current ? fresh : uint4{};
#pragma unroll
      for (int w = 0; w < 4; ++w) tokens.b[j][Base::word_of(column + 2 * w)] = (&b[i].x)[w];
      if (j == current && appends() && blockIdx.x == 0) store_as(kept + j * N, fresh);
      const float overlap = reduce_lanes<kLanes>(Octet::from(b[i]).dot(Octet::from(c)));
      if (column == 0) tokens.overlaps[j] = overlap;
    }
  }

  // A thread takes eight rows of one token. Lanes go newest first, so a running sum gives the steps after each.
  template <bool Settle>
  MORAY_INLINE void weigh_inputs() const {
    const int j = kSteps - 1 - threadIdx.x % kSteps, offset = threadIdx.x / kSteps * 8;
    const int row = run.first + (offset < run.count ? offset : 0);
    const int head = p.head_rows.divide(row), within = row - head * p.head_size;
    const int64_t place = p.pending.first_step(p, run.slot, head) + min(j, kSteps - 2);
    bf16* kept_x = p.pending.x + place * p.head_size + within;
    const uint4 old_x = load_as<uint4>(kept_x), new_x = Settle ? uint4{} : load_as<uint4>(p.xbc[run.token] + row);
    const float old_step = p.pending.steps[place], rate = p.decay_rate[head], skip = p.skip[head];
    const float new_step = Settle ? 0 : p.step(run.token, head);

    const float step = j < pending ? old_step : j == current ? new_step : 0;
    const float from_here = running_sum<kSteps>(step, threadIdx.x), after = __shfl_up_sync(kAllLanes, from_here, 1);
    const Octet x = Octet::from(j < pending ? old_x : j == current ? new_x : uint4{});
    x.times(j == kSteps - 1 ? step : step * __expf(rate * after)).store(&tokens.inputs[j][offset]);
    if (j == 0) tokens.decays[offset / 8] = expf(rate * from_here);
    if (j != current) return;
    x.times(skip).store(&tokens.skipped[offset]);
    if (!appends() || offset >= run.count) return;
    store_as(kept_x, new_x);
    if (within == 0) p.pending.steps[place] = step;
  }

  MORAY_INLINE void emit_outputs() const {
    constexpr int kSharing = kTeam / kRows;  // lanes that end up with the same row
    float from_state[kRows] = {};
#pragma unroll
    for (int line = 0; line < kLines; ++line) {
      const float4* c = reinterpret_cast<const float4*>(&tokens.c[line * kLine + lane() * kPiece]);
      const Octet my_c = Octet::from(c[0], kPiece == 8 ? c[1] : float4{});
#pragma unroll
      for (int i = 0; i < kRows * kPiece; ++i)
        from_state[i / kPiece] += values(i / kPiece, line)[i % kPiece] * my_c[i % kPiece];
    }
    const int row = my_row() + lane() / kSharing, part = lane() % kSharing;
    float y = tokens.decays[row / 8] * scatter_sums<kTeam>(from_state, lane());
#pragma unroll
    for (int j = 0; j < kSteps; j += kSharing) y += tokens.overlaps[j + part] * tokens.inputs[j + part][row];
    y = reduce_lanes<kSharing>(y) + tokens.skipped[row];
    if (part == 0 && row < run.count) p.y[run.token][run.first + row] = __float2bfloat16(y);
  }

  // The left operand for two of each team's rows. A team is two of the operand's rows, one for each half of a line,
  // and the depth is [half][token], with zeros for the other half. Two bfloat16 terms keep 16 bits of each input.
  MORAY_INLINE void load_inputs(uint32_t (&leading)[4], uint32_t (&rest)[4], int row) const {
    const int j = threadIdx.x % 4 * 2;
    const bool far = lane() >= 4;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const float even = tokens.inputs[j][my_row() + row + r], odd = tokens.inputs[j + 1][my_row() + row + r];
      const uint32_t first = pack(even, odd), second = pack(even - unpack(first).x, odd - unpack(first).y);
      leading[r] = far ? 0 : first, leading[2 + r] = far ? first : 0;
      rest[r] = far ? 0 : second, rest[2 + r] = far ? second : 0;
    }
  }

  // The tensor cores add up only the increments: they truncate, which would bias the state itself.
  MORAY_INLINE void write_state(int position) {
    const float decay = tokens.decays[my_row() / 8];
    const uint32_t b_rows = shared_address(&tokens.b[threadIdx.x % 8][threadIdx.x % 32 / 8 * 4]);
    State* target = first_piece();
    // Unrolled, this needs more registers than there are. So the rows move up to the loop, two at a time.
#pragma unroll 1
    for (int row = 0; row < kRows; row += 2) {
      uint32_t leading[4], rest[4];
      load_inputs(leading, rest, row);
#pragma unroll
      for (int line = 0; line < kLines; ++line) {
        float increments[kPiece / 2][4] = {};
#pragma unroll
        for (int pair = 0; pair < kPiece / 2; pair += 2) {
          uint32_t b[4];
          load_matrices_transposed(b, b_rows + 2 * line * kLine + 32 * pair);
#pragma unroll
          for (int i = 0; i < 4; ++i)
            mma(increments[pair + i % 2], i < 2 ? rest : leading, b[i % 2 * 2], b[i % 2 * 2 + 1]);
        }
#pragma unroll
        for (int r = 0; r < 2; ++r) {
          Octet state = values(r, line);
#pragma unroll
          for (int i = 0; i < kPiece; ++i) state[i] = decay * state[i] + increments[i / 2][2 * r + i % 2];
          uint4 piece = bits_as<uint4>(state.quad(0));
          if constexpr (kPiece == 8) {
            piece = p.narrow<State>(state, run.first + my_row() + row + r, line * kLine + lane() * kPiece, position);
          }
          if (my_row() < run.count) store_as(target + (row + r) * N + line * kLine, piece);
        }
      }
#pragma unroll
      for (int i = 0; i < (kRows - 2) * kLines; ++i)
        pieces[i / kLines][i % kLines] = pieces[i / kLines + 2][i % kLines];
    }
  }
};

// A block asks for all its rows at once, into registers. Memory stays busy only if they are some 32 KB.
template <typename State, int N>
constexpr int rows_in(int kib) {
  return std::clamp<int>(kib * 1024 / (N * sizeof(State)), 32, 128);
}

// With Settle there is no current token.
template <typename State, int N, int BlockRows, bool Settle>
__global__ void __launch_bounds__(kUpdateThreads, BlockRows * N * sizeof(State) > 16 * 1024 ? 4 : 5)
    deferred_kernel(const __grid_constant__ Arguments p) {
  __shared__ Tokens<N, BlockRows> tokens;
  const bool of_prefill = Settle && p.prefill;
  Block<State, N, BlockRows> block{{}, p, tokens, RowRun(p, BlockRows, of_prefill ? p.prefill : nullptr)};
  const RowRun& run = block.run;
  const int position = (of_prefill ? p.prefill[run.token].position : p.positions[run.token]) - Settle;
  int* counts = p.pending.counts(p, run);
  if (kHopper && !Settle && gridDim.z <= kSmallBatch) block.prefetch(counts);
  begin_long_kernel();
  if (Settle ? run.slot == 0 : skip_padding(p, run.slot, run.token, run.first, run.count)) return;

  block.pending = of_prefill && !p.prefill[run.token].has_state ? 0 : *counts & (kSteps - 1);
  block.current = Settle ? -1 : block.pending;
  const bool writes = Settle ? block.pending > 0 : !block.appends();
  if (!Settle || writes) {
    block.request_state();
    block.template gather_tokens<Settle>();
  }
  __syncthreads();
  if (threadIdx.x < run.count / kRowGroup) counts[threadIdx.x] = block.appends() ? block.pending + 1 : 0;
  if constexpr (!Settle) block.emit_outputs();
  if (writes) block.write_state(position);
}

Arguments with_pending(const Update& update, const Tensor& state, MORAY_PENDING_PARAMETERS) {
  MORAY_REQUIRE(pending_count.has_value()) << "deferring needs the pending tensors";
  return {update, {update, state, MORAY_PENDING_ARGUMENTS}};
}

}  // namespace

void ssu_deferred(MORAY_UPDATE_PARAMETERS, int block_rows, MORAY_PENDING_PARAMETERS) {
  const Arguments p = with_pending(describe_update(MORAY_UPDATE_ARGUMENTS), state, MORAY_PENDING_ARGUMENTS);
  with_state(state, [&](auto type, auto size) {
    using State = decltype(type);
    constexpr int kSize = decltype(size)::value;
    with_constant<32, rows_in<State, kSize>(16), rows_in<State, kSize>(32)>(block_rows, "blocks of", [&](auto rows) {
      launch(deferred_kernel<State, kSize, decltype(rows)::value, false>, RowRun::grid(p, block_rows, tokens),
             kUpdateThreads, 0, p);
    });
  });
}

// Writes what is pending: for the rows of `prefill` if it is given, else for the decode rows.
void settle(MORAY_UPDATE_PARAMETERS, MaybeTensor prefill, MORAY_PENDING_PARAMETERS) {
  Arguments p = with_pending(describe_update(MORAY_UPDATE_ARGUMENTS), state, MORAY_PENDING_ARGUMENTS);
  if (prefill.has_value()) p.prefill = prefill_rows(prefill.value()), tokens = prefill.value().size(0);
  with_state(state, [&](auto type, auto size) {
    constexpr int kSize = decltype(size)::value, kRows = rows_in<decltype(type), kSize>(16);
    launch(deferred_kernel<decltype(type), kSize, kRows, true>, RowRun::grid(p, kRows, tokens), kUpdateThreads, 0, p);
  });
}

}  // namespace moray

MORAY_EXPORT(ssu_deferred);
MORAY_EXPORT(settle);
