// A single token's norm and router. The matrix is small and the time is all latency, so a thread has its weights in
// registers before the wait: eight columns of each of the block's rows.
#ifdef MORAY_HOPPER
#include "../product.cuh"
#include "inputs.cuh"

namespace moray::single {
namespace {

constexpr int kRows = 8, kMostThreads = 1024;

struct RouterArguments {
  Product product;
  Norm norm;
};

// Lanes 4r to 4r+3 get the warp's sum for row r. In each step a lane keeps half of its rows, and gives the others.
MORAY_INLINE float add_by_rows(float (&sums)[kRows], int lane) {
#pragma unroll
  for (int half = kRows / 2; half > 0; half /= 2) {
    const bool keeps_later = lane & 4 * half;
#pragma unroll
    for (int i = 0; i < half; ++i) {
      const float kept = keeps_later ? sums[i + half] : sums[i], given = keeps_later ? sums[i] : sums[i + half];
      sums[i] = kept + __shfl_xor_sync(kAllLanes, given, 4 * half);
    }
  }
  return reduce_lanes<4>(sums[0]);
}

__global__ void __launch_bounds__(kMostThreads) router_kernel(const __grid_constant__ RouterArguments a) {
  extern __shared__ __align__(16) bf16 normed[];
  __shared__ float of_warps[kMostThreads / 32][kRows];
  admit_next_kernel();
  const Product& p = a.product;
  const int lane = threadIdx.x % 32, column = column_of(0), first = blockIdx.x * kRows;
  uint4 weights[kRows] = {}, x{};
#pragma unroll
  for (int row = 0; row < kRows; ++row) {
    load_if(column < p.depth, weights[row],
            reinterpret_cast<const bf16*>(p.weights) + (first + row) * p.depth + column);
  }
  float* const logit = kept_in_registers(p.wide_out.data + first + lane / 4);
  const Normalizer<1> normalizer(a.norm, p.x.data, p.depth, normed);

  wait_for_inputs();
  if (a.norm.weight) {
    normalizer.run(p.chunks);
    if (column < p.depth) x = load_as<uint4>(normed + column);
  } else {
    load_if(column < p.depth, x, normalizer.x);
  }
  float sums[kRows];
#pragma unroll
  for (int row = 0; row < kRows; ++row) sums[row] = Octet::from(weights[row]).dot(Octet::from(x));
  const float of_warp = add_by_rows(sums, lane);
  if (lane % 4 == 0) of_warps[threadIdx.x / 32][lane / 4] = of_warp;
  __syncthreads();
  if (threadIdx.x >= 32) return;
  float total = 0;
#pragma unroll
  for (int i = 0; i < kMostThreads / 32; i += 4) {
    total += i + lane % 4 < blockDim.x / 32 ? of_warps[i + lane % 4][lane / 4] : 0;
  }
  total = reduce_lanes<4>(total);
  if (lane % 4 == 0) *logit = total;
}

}  // namespace

void run_router(MORAY_OPERAND_PARAMETERS, MORAY_NORM_PARAMETERS) {
  const Product p = describe_operands<Bf16>(MORAY_OPERAND_ARGUMENTS);
  const int threads = 32 * ceil_div(p.depth, kGroupColumns);
  MORAY_REQUIRE(p.outputs == 1 && p.wide_out.data && rows % kRows == 0 && threads <= kMostThreads)
      << "this router takes one token of up to " << 8 * kMostThreads << " columns, and rows in eights";
  leave_room_beside(router_kernel);
  launch(router_kernel, rows / kRows, threads, p.chunks * kChunkDepth * sizeof(bf16),
         RouterArguments{p, describe_norm(p.depth, threads, MORAY_NORM_ARGUMENTS)});
}

}  // namespace moray::single

TVM_FFI_DLL_EXPORT_TYPED_FUNC(single_router, moray::single::run_router);
#endif
