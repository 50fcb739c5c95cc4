// The host's side of the `deferred` update.
#pragma once

#include "deferred.cuh"

namespace moray {

// `norm_rows` is the size of the norm's groups, or 0 for no norm.
#define MORAY_ROOM_PARAMETERS Tensor state, int x_places, int width, int pass_rows, int run_rows, int norm_rows
#define MORAY_ROOM_ARGUMENTS state, x_places, width, pass_rows, run_rows, norm_rows

// That one run of rows may belong to.
inline int most_heads(int head_size, int run_rows, int group_heads) {
  const bool aligned = run_rows % head_size == 0 || head_size % run_rows == 0;
  return std::min(group_heads, ceil_div(run_rows, head_size) + !aligned);
}

// Calls `body` with the kernel, the shared memory that its blocks take, and the threads that they need for a head.
template <typename Rule, typename Body>
void with_deferred_kernel(MORAY_ROOM_PARAMETERS, Body body) {
  MORAY_REQUIRE(width >= 1 && width <= 16) << "a decode row has 1 to 16 tokens, not " << width;
  const int norm_bytes = norm_rows ? NormedRows::shared_bytes(run_rows, ceil_div(norm_rows, run_rows), width) : 0;
  with_state_of<Rule>(state, [&](auto type, auto size) {
    with_least<1, 4, 16>(width, "rows of", [&](auto most) {
      using State = decltype(type);
      constexpr int kSize = decltype(size)::value, kWidth = decltype(most)::value;
      using Block = DeferredBlock<Rule, State, kSize, kWidth>;
      body(deferred_kernel<Rule, State, kSize, kWidth>, Block::shared_bytes(x_places, pass_rows, run_rows) + norm_bytes,
           Block::kHeadLanes);
    });
  });
}

template <typename Rule>
int deferred_bytes(MORAY_ROOM_PARAMETERS) {
  int taken;
  with_deferred_kernel<Rule>(MORAY_ROOM_ARGUMENTS, [&](auto, int bytes, int) { taken = bytes; });
  return taken;
}

#define MORAY_DEFERRED_PARAMETERS                                                                                      \
  MORAY_LOG_PARAMETERS, int width, int threads, int pass_rows, int run_rows, bool cache_is_ready, MaybeTensor history, \
      Tensor taps, Tensor biases, MaybeTensor gate, MaybeTensor norm_weight, double epsilon
#define MORAY_DEFERRED_ARGUMENTS                                                                                      \
  MORAY_LOG_ARGUMENTS, width, threads, pass_rows, run_rows, cache_is_ready, history, taps, biases, gate, norm_weight, \
      epsilon

// Given a `history`, it convolves the inputs first. Given a `gate`, it ends with the gated norm.
template <typename Rule>
void update_deferred(const Update& p, const Rule& rule, const Tensor& state, int tokens, int rows,
                     MORAY_DEFERRED_PARAMETERS) {
  const int all_rows = p.heads * p.head_size;
  const Log<typename Rule::Input> log(p, state, MORAY_LOG_ARGUMENTS);
  MORAY_REQUIRE(kRound - 1 + width <= log.x_places.count && kRound - 1 + 2 * width <= log.places.count)
      << "the log has no room for decode rows of " << width << " tokens";
  MORAY_REQUIRE(int64_t{rows} * width <= tokens) << "xbc has fewer rows than the batch";
  MORAY_REQUIRE((threads == 128 || threads == 256) && threads >= p.state_size && pass_rows > 0 &&
                run_rows <= 8 * threads && pass_rows % 32 == 0 && run_rows > 0 && run_rows % pass_rows == 0)
      << "no kernel has " << threads << " threads for " << run_rows << " rows in passes of " << pass_rows;
  Convolution convolution;
  if (history.has_value()) convolution = {history.value(), taps, biases, all_rows + 2 * p.groups * p.state_size, width};
  GatedNorm norm;
  const int norm_rows = gate.has_value() ? Rule::norm_rows(p) : 0;
  if (norm_rows) {
    norm = {matrix<const bf16>(gate.value(), "gate", tokens, all_rows),
            flat<const float>(norm_weight, "the norm's weight", Rule::kGatesFirst ? all_rows : norm_rows), norm_rows,
            float(epsilon), ceil_div(norm_rows, run_rows)};
    MORAY_REQUIRE(norm.weight && norm_rows % GatedNorm::kUnit == 0 && kLargestCluster % norm.cluster == 0 &&
                  (run_rows % norm_rows == 0 || norm_rows % run_rows == 0))
        << "blocks of " << run_rows << " rows cannot norm groups of " << norm_rows;
  }
  const DeferredArguments<Rule> arguments{p, rule, log, convolution, norm, width, pass_rows, run_rows, cache_is_ready};
  with_deferred_kernel<Rule>(
      state, log.x_places.count, width, pass_rows, run_rows, norm_rows, [&](auto kernel, int bytes, int head_lanes) {
        MORAY_REQUIRE(most_heads(p.head_size, run_rows, p.heads / p.groups) * head_lanes <= threads)
            << run_rows << " rows have too many heads";

        launch(kernel, RowRun::grid(p, run_rows, rows), threads, bytes, arguments, dim3(norm.cluster));
      });
}

}  // namespace moray
