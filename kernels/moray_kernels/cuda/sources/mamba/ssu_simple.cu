// SSU `simple`: every thread requests its share of the state at once, straight into registers.
#include "../recurrent/update.cuh"

namespace moray {
namespace {

template <typename State, int N, int BlockRows>
__global__ void __launch_bounds__(kUpdateThreads) simple_kernel(Update p) {
  using Share = RowShare<State, N>;
  constexpr int kPasses = BlockRows / Share::kRowsAtOnce;
  __shared__ RowInput inputs[BlockRows];
  begin_long_kernel();
  const RowRun run(p, BlockRows);
  if (skip_padding(p, run.slot, run.token, run.first, run.count)) return;

  const int my_row = threadIdx.x / Share::kLanes, position = p.positions[run.token];
  Share shares[kPasses];
#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) {
    const int row = my_row + pass * Share::kRowsAtOnce;
    if (row < run.count) shares[pass].load(p.state_row<State>(run.slot, run.first + row));
  }
  const Octet b = Octet::from(Share::load_vector(p.b(run.token, run.group)));
  const Octet c = Octet::from(Share::load_vector(p.c(run.token, run.group)));
  if (threadIdx.x < run.count) inputs[threadIdx.x] = RowInput::of(p, run.token, run.first + threadIdx.x);
  __syncthreads();

#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) {
    const int row = my_row + pass * Share::kRowsAtOnce;
    if (row >= run.count) break;
    const Octet state = inputs[row].advance(shares[pass].values(), b);
    Share::store(p, state, run.slot, run.first + row, position);
    const float y = reduce_lanes<Share::kLanes>(state.dot(c)) + inputs[row].skip;
    if (threadIdx.x % Share::kLanes == 0) p.y[run.token][run.first + row] = __float2bfloat16(y);
  }
}

}  // namespace

void ssu_simple(MORAY_UPDATE_PARAMETERS, int block_rows) {
  const Update p = describe_update(MORAY_UPDATE_ARGUMENTS);
  with_state(state, [&](auto type, auto size) {
    constexpr int kSize = decltype(size)::value;
    with_constant<16, kSize == 64 ? 64 : 32>(block_rows, "blocks of", [&](auto rows) {
      launch(simple_kernel<decltype(type), kSize, decltype(rows)::value>, RowRun::grid(p, block_rows, tokens),
             kUpdateThreads, 0, p);
    });
  });
}

}  // namespace moray

MORAY_EXPORT(ssu_simple);
