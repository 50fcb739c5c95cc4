// Before a scan: writes the logged tokens of each prefill row into its state, and leaves its log empty.
#pragma once

#include "log.cuh"

namespace moray {

constexpr int kSettleThreads = 256, kSettleRows = 64;

template <typename Rule>
struct SettleArguments : Update {
  Log<typename Rule::Input> log;
  const PrefillRow* prefill;
};

template <typename Rule, typename State, int N>
__global__ void __launch_bounds__(kSettleThreads) settle_kernel(const __grid_constant__ SettleArguments<Rule> p) {
  extern __shared__ __align__(kSwizzleAlignment) uint8_t shared[];
  const PrefillRow row = p.prefill[blockIdx.z];
  const RowRun run(p, kSettleRows, p.prefill);
  const LoggedState<Rule, State, N> state(p, p.log, run, kSettleRows, shared);
  begin_long_kernel();
  if (row.slot == 0) return;
  if (const int from = state.first_waiting(state.request_written(), row.position);
      row.has_state && from < row.position) {
    const Pass pass(run, 0, kSettleRows);
    state.tiles.request(pass);
    state.fetch_due(from, row.position);
    state.write(pass, from, row.position);
    wait_until_sent();
  }
  __syncthreads();
  state.mark_written(row.position + row.length);
}

template <typename Rule>
void settle(const Update& update, const Tensor& state, const Tensor& prefill, MORAY_LOG_PARAMETERS) {
  const SettleArguments<Rule> p{update, {update, state, MORAY_LOG_ARGUMENTS}, prefill_rows(prefill)};
  with_state_of<Rule>(state, [&](auto type, auto size) {
    constexpr int kSize = decltype(size)::value;
    const int bytes =
        LoggedState<Rule, decltype(type), kSize>::end_after(0, p.log.x_places.count, kSettleRows, kSettleRows);
    launch(settle_kernel<Rule, decltype(type), kSize>, RowRun::grid(p, kSettleRows, prefill.size(0)), kSettleThreads,
           bytes, p);
  });
}

}  // namespace moray
