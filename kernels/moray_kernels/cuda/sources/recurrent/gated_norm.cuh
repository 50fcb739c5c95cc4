// The gate and norm after a recurrence, within the kernel that computes it. A block holds whole groups of the norm, or
// a cluster holds one. Squares are added by warp and then in order, so the sum does not depend on which it is.
#pragma once

#include "../common/cluster.cuh"
#include "../common/numbers.cuh"

namespace moray {

// Over each run of `Lanes`: neighbours first, so that a thread with eight rows can add in the same order.
template <int Lanes>
MORAY_INLINE float sum_by_pairs(float value) {
#pragma unroll
  for (int distance = 1; distance < Lanes; distance *= 2) value += __shfl_xor_sync(kAllLanes, value, distance);
  return value;
}

struct GatedNorm {
  static constexpr int kUnit = 4 * 32;  // rows whose squares are read at once
  Rows<const bf16> gate{};              // null: y leaves as it is
  const float* weight;
  Divisor group_rows;
  float epsilon, share;
  int cluster = 1;

  GatedNorm() = default;
  GatedNorm(Rows<const bf16> gate, const float* weight, int rows, float epsilon, int cluster = 1)
      : gate(gate), weight(weight), group_rows(rows), epsilon(epsilon), share(1.0f / rows), cluster(cluster) {}

  // From the squares of each 32 rows.
  MORAY_INLINE float sum_of_group(const float* squares) const {
    float4 sums{};
#pragma unroll 4
    for (int row = 0; row < group_rows.divisor; row += kUnit, squares += 4) sums = sums + load_as<float4>(squares);
    return (sums.x + sums.y) + (sums.z + sums.w);
  }
  MORAY_INLINE float factor(float squares) const { return rsqrtf(fmaf(squares, share, epsilon)); }
};

struct NormedRows {
  const GatedNorm& norm;
  Doorbell& bell;
  float* squares;  // in shared memory: [token][warp of the cluster]
  unsigned rows, width;

  static int shared_bytes(int rows, int cluster, int width) { return width * rows * cluster / 32 * sizeof(float); }

  MORAY_INLINE NormedRows(const GatedNorm& norm, Doorbell& bell, void* shared, int rows, int width)
      : norm(norm), bell(bell), squares(static_cast<float*>(shared)), rows(rows), width(width) {}

  MORAY_INLINE bool is_shared() const { return kHopper && norm.cluster > 1; }
  MORAY_INLINE unsigned warps() const { return rows * norm.cluster / 32; }
  MORAY_INLINE unsigned first_row() const { return (blockIdx.x & (norm.cluster - 1)) * rows; }

  // No block may send before every bell is set up.
  MORAY_INLINE void set_up_bell() const {
    if (!is_shared()) return;
    if (threadIdx.x < 32) bell.expect(width * warps() * sizeof(float));
    arrive_in_cluster();
  }
  MORAY_INLINE void wait_for_bells() const {
    if (is_shared()) wait_for_cluster();
  }

  // By whole warps. `counted` is what the norm measures, for each token.
  template <int Width>
  MORAY_INLINE void add(unsigned row, const float (&counted)[Width]) const {
    float sums[Width];
#pragma unroll
    for (int t = 0; t < Width; ++t) {
      sums[t] = sum_by_pairs<32>(__fmul_rn(counted[t], counted[t]));
    }
    const int lane = threadIdx.x % 32;
    if (lane >= norm.cluster) return;
#pragma unroll
    for (int t = 0; t < Width; ++t) {
      if (t >= width) break;
      float* place = squares + (t * warps() + (first_row() + row) / 32);
      if (is_shared()) {
        MORAY_ON_HOPPER("st.async.shared::cluster.mbarrier::complete_tx::bytes.f32 [%0], %2, [%1];" ::"r"(
                            Doorbell::in_block(lane, place)),
                        "r"(Doorbell::in_block(lane, &bell)), "f"(sums[t]) : "memory");
      } else {
        *place = sums[t];
      }
    }
  }

  // Every block of a cluster sends all its squares before it gets here, so the bell rings. A warp takes a token.
  // `values(token, row)` gives four rows of what the norm scales.
  template <typename Values>
  MORAY_INLINE void store(Rows<bf16> out, unsigned count, Values values) const {
    __syncthreads();
    if (is_shared()) bell.wait();
    const unsigned group_warps = unsigned(norm.group_rows.divisor) / 32, lanes = width == 1 ? blockDim.x : 32;
#pragma unroll 1
    for (unsigned token = width == 1 ? 0 : threadIdx.x / 32; token < width; token += blockDim.x / 32) {
#pragma unroll 1
      for (unsigned row = 4 * (threadIdx.x & (lanes - 1)); row < count; row += 4 * lanes) {
        const float4 own = values(token, row);
        const float* group = squares + (token * warps() + norm.group_rows.divide(first_row() + row) * group_warps);
        const float factor = norm.factor(norm.sum_of_group(group));
        store_as(out[token] + row, uint2{pack(factor * own.x, factor * own.y), pack(factor * own.z, factor * own.w)});
      }
    }
  }
};

}  // namespace moray
