// SSU `vertical`: a block walks down the state in tiles of whole rows, with later tiles already on their
// way to shared memory. The lanes that share a row add up its output.
#include "../recurrent/update.cuh"

namespace moray {
namespace {

constexpr int kMaxBlockRows = 256;
constexpr int kStageBytes = 16 * 1024;

struct Arguments : Update {
  int block_rows;
};

template <typename State, int N>
__global__ void __launch_bounds__(kUpdateThreads) vertical_kernel(Arguments p) {
  using Share = RowShare<State, N>;
  constexpr int kStages = kStageBytes / (sizeof(Share) * kUpdateThreads);
  // A thread reads back only what it copied itself, so the ring needs no barriers.
  __shared__ uint4 ring[kStages][Share::kPieces][kUpdateThreads];
  __shared__ RowInput inputs[kMaxBlockRows];
  begin_long_kernel();
  const RowRun run(p, p.block_rows);
  if (skip_padding(p, run.slot, run.token, run.first, run.count)) return;

  const int my_row = threadIdx.x / Share::kLanes, tiles = run.count / Share::kRowsAtOnce;
  const State* source = p.state_row<State>(run.slot, run.first + my_row);
  const auto request = [&](int tile) {
#pragma unroll
    for (int i = 0; i < Share::kPieces; ++i) {
      if (tile >= tiles) break;
      copy_async(shared_address(&ring[tile % kStages][i][threadIdx.x]),
                 source + tile * Share::kRowsAtOnce * N + Share::column(i));
    }
    commit_copies();
  };
#pragma unroll
  for (int tile = 0; tile < kStages - 1; ++tile) request(tile);

  const int position = p.positions[run.token];
  const Octet b = Octet::from(Share::load_vector(p.b(run.token, run.group)));
  const Octet c = Octet::from(Share::load_vector(p.c(run.token, run.group)));
  for (int row = threadIdx.x; row < run.count; row += kUpdateThreads) {
    inputs[row] = RowInput::of(p, run.token, run.first + row);
  }
  __syncthreads();

  for (int tile = 0; tile < tiles; ++tile) {
    request(tile + kStages - 1);
    wait_for_copies<kStages - 1>();
    Share share;
#pragma unroll
    for (int i = 0; i < Share::kPieces; ++i) share.pieces[i] = ring[tile % kStages][i][threadIdx.x];
    const int row = my_row + tile * Share::kRowsAtOnce;
    const Octet state = inputs[row].advance(share.values(), b);
    Share::store(p, state, run.slot, run.first + row, position);
    const float y = reduce_lanes<Share::kLanes>(state.dot(c)) + inputs[row].skip;
    if (threadIdx.x % Share::kLanes == 0) p.y[run.token][run.first + row] = __float2bfloat16(y);
  }
}

}  // namespace

void ssu_vertical(MORAY_UPDATE_PARAMETERS, int block_rows) {
  MORAY_REQUIRE(block_rows > 0 && block_rows <= kMaxBlockRows && block_rows % kRowGroup == 0)
      << "a block takes up to " << kMaxBlockRows << " rows, in steps of " << kRowGroup;
  const Arguments p{describe_update(MORAY_UPDATE_ARGUMENTS), block_rows};
  with_state(state, [&](auto type, auto size) {
    launch(vertical_kernel<decltype(type), decltype(size)::value>, RowRun::grid(p, block_rows, tokens), kUpdateThreads,
           0, p);
  });
}

}  // namespace moray

MORAY_EXPORT(ssu_vertical);
