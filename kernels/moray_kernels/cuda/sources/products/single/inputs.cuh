// The two ways in which a block gets its activations into shared memory: it copies them, or computes them as a norm.
// They fill whole chunks, and are zero past the depth. What is constructed needs nothing from the kernel before.
#pragma once

#include "../../norm_row.cuh"
#include "../layouts.cuh"

namespace moray::single {

template <typename T>
MORAY_INLINE T* kept_in_registers(T* pointer) {
  const uint2 halves = bits_as<uint2>(pointer);
  return bits_as<T*>(uint2{kept_in_register(halves.x), kept_in_register(halves.y)});
}

// One thread's part, among `threads`, in copying a row.
struct Copier {
  const bf16* source;
  uint32_t target;
  int column, step, depth, end;

  MORAY_INLINE Copier(const bf16* row, int depth, uint32_t inputs, int chunks, int thread = threadIdx.x,
                      int threads = blockDim.x)
      : source(kept_in_registers(row + 8 * thread)),
        target(kept_in_register(inputs + 16 * thread)),
        column(8 * thread),
        step(8 * threads),
        depth(depth),
        end(chunks * kChunkDepth) {}

  MORAY_INLINE void request() {
#pragma unroll 1
    for (; column < end; column += step, source += step, target += 2 * step) copy_async(target, source, column < depth);
    commit_copies();
  }
};

// What makes a product's token the norm of x + residual.
struct Norm {
  static constexpr int kMaxOctets = 2;  // for each thread
  const float* weight;                  // null: x is ready
  const bf16* residual;                 // may be null
  bf16 *total, *out;                    // where the first block stores the sum and the norm; the same
  float epsilon;
};

#define MORAY_NORM_PARAMETERS \
  MaybeTensor norm_weight, MaybeTensor residual, MaybeTensor total, MaybeTensor normed, double epsilon
#define MORAY_NORM_ARGUMENTS norm_weight, residual, total, normed, epsilon

inline Norm describe_norm(int width, int threads, MORAY_NORM_PARAMETERS) {
  if (!norm_weight.has_value()) return {};
  MORAY_REQUIRE(width <= 8 * Norm::kMaxOctets * threads) << "too much for a block to norm";
  const auto row = [&](const MaybeTensor& tensor, const char* name) {
    return tensor.has_value() ? matrix<bf16>(tensor.value(), name, 1, width).data : nullptr;
  };
  return {flat<const float>(norm_weight, "weight", width, 16), row(residual, "residual"), row(total, "total"),
          row(normed, "normed"), float(epsilon)};
}

// Gives the bits of add_rms_norm.
template <int Octets>
struct Normalizer {
  const Norm& norm;
  int width;
  const bf16 *x, *residual;
  bf16* inputs;
  Octet first_weights[1] = {};

  MORAY_INLINE Normalizer(const Norm& norm, const bf16* row, int width, bf16* inputs)
      : norm(norm),
        width(width),
        x(kept_in_registers(row + column_of(0))),
        residual(kept_in_registers(norm.residual + column_of(0))),
        inputs(inputs) {
    load_weights(first_weights, norm.weight, width);
    if (!has_second()) return;
    const Octet second = Octet::load(norm.weight + column_of(1));
    store_as(inputs + column_of(0), second.quad(0)), store_as(inputs + column_of(1), second.quad(1));
  }

  // A second octet's weights wait where the thread's results will go. In registers they would cause spills, and
  // reading one back can take a microsecond behind the matrix.
  MORAY_INLINE bool has_second() const { return Octets > 1 && column_of(1) < width; }
  MORAY_INLINE Octet second_weights() const {
    return has_second() ? Octet::from(load_as<float4>(inputs + column_of(0)), load_as<float4>(inputs + column_of(1)))
                        : Octet{};
  }

  // By the whole block, which is synchronised afterwards.
  MORAY_INLINE void run(int chunks) const {
    __shared__ float squares_of_groups[kMaxGroups];
    uint4 sums[Octets] = {}, residuals[Octets] = {};
#pragma unroll
    for (int o = 0; o < Octets; ++o) {
      load_if(column_of(o) < width, sums[o], x + 8 * o * blockDim.x);
      load_if(column_of(o) < width && norm.residual, residuals[o], residual + 8 * o * blockDim.x);
    }
#pragma unroll
    for (int o = 0; o < Octets; ++o) {
      sums[o] = rounded_sum(sums[o], residuals[o]);
      const float squares = reduce_lanes(Octet::from(sums[o]).dot(Octet::from(sums[o])));
      if (threadIdx.x % 32 == 0) squares_of_groups[uint32_t(column_of(o)) / kGroupColumns] = squares;
    }
    __syncthreads();
    const float factor = norm_factor(squares_of_groups, width, norm.epsilon);
    uint4 results[Octets];
#pragma unroll
    for (int o = 0; o < Octets; ++o) {
      const Octet weights = o ? second_weights() : first_weights[0];
      Octet values = Octet::from(sums[o]);
#pragma unroll
      for (int i = 0; i < 8; ++i) values[i] *= factor * weights[i];
      results[o] = values.packed();
    }
#pragma unroll
    for (int o = 0; o < Octets; ++o) {
      if (column_of(o) < chunks * kChunkDepth) store_as(inputs + column_of(o), results[o]);
    }
    __syncthreads();
    if (blockIdx.x > 0) return;
#pragma unroll
    for (int o = 0; o < Octets; ++o) {
      if (column_of(o) >= width) break;
      if (norm.total) store_as(norm.total + column_of(o), sums[o]);
      if (norm.out) store_as(norm.out + column_of(o), load_as<uint4>(inputs + column_of(o)));
    }
  }
};

}  // namespace moray::single
