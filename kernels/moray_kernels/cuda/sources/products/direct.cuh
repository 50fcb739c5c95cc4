// The product for few tokens, where latency is the cost, not arithmetic.
//
// A strip's depth is shared out among several warps, whose sums meet at the end. Each weight is used once,
// by one warp, so every warp has a ring of its own in shared memory and needs no barriers. Where the
// weights are known early, the rings fill while the kernels before are still running.
#pragma once

#include "product.cuh"

namespace moray::direct {

constexpr int kMaxWarps = 16;

struct Arguments {
  Product product;
  int strips;      // in a block
  Divisor splits;  // warps that share a strip
  int chunks_each;
  bool routed_earlier;  // the routes come from further back than the kernel before
};

// The entries of one expert's list that a block takes, from `first` on; none if `first` is negative.
struct Work {
  int expert, first;
};

MORAY_INLINE Work find_work(const Product& p, int capacity) {
  if (!p.counts) return {0, int(blockIdx.y) * capacity};
  // There is a block for every assignment, and the one that heads a run of `capacity` does the whole run.
  const int2 place = p.places[blockIdx.y];
  return {place.x, place.y % capacity ? -1 : place.y};
}

// The B operands of one chunk. Lane 4g+t feeds token g of each octet.
template <typename Format, int Octets>
struct Activations {
  int output_rows[Octets];  // negative: no token
  const bf16* sources[Octets];
  int remaining;
  // Of even and odd chunks. Past the depth they keep old values, which meet weights of zero.
  uint4 halves[2][Octets][2] = {};

  MORAY_INLINE Activations(const Product& p, Work work, int chunk, int lane) {
    const int column = chunk * kChunkDepth + Format::share_depth(lane, 0),
              count = p.counts ? p.counts[work.expert] : p.outputs;
    remaining = p.depth - column;
#pragma unroll
    for (int octet = 0; octet < Octets; ++octet) {
      // Read before `count` has come, so that the two latencies overlap.
      const int index = work.first + 8 * octet + lane / 4,
                row = p.output_row(work.expert, min(index, p.list_length - 1));
      output_rows[octet] = index < count ? row : -1;
      // A lane with no token reads the first row, and its sums are never stored.
      sources[octet] = p.x[p.input_row(max(output_rows[octet], 0))] + column;
    }
  }

  // `chunk` counts from the start of this turn of the ring.
  MORAY_INLINE void request(int chunk) {
#pragma unroll
    for (int i = 0; i < 2 * Octets; ++i) {
      const int offset = chunk * kChunkDepth + Format::share_depth(0, i % 2);
      load_if(offset < remaining, halves[chunk % 2][i / 2][i % 2], sources[i / 2] + offset);
    }
  }

  MORAY_INLINE void turn() {
#pragma unroll
    for (int octet = 0; octet < Octets; ++octet) sources[octet] += Format::Reader::kPlaces * kChunkDepth;
    remaining -= Format::Reader::kPlaces * kChunkDepth;
  }

  // The weights are paired anew, so that each B operand is two neighbouring registers as they were loaded.
  MORAY_INLINE void multiply(float (&sums)[Octets][4], const uint32_t (&w)[4][4], int chunk) const {
#pragma unroll
    for (int i = 0; i < 4 * Octets; ++i) {
      const int half = i / Octets / 2, f = i / Octets % 2 * 2;
      const uint32_t* x = &halves[chunk % 2][i % Octets][half].x;
      mma(sums[i % Octets], {w[f][2 * half], w[f][2 * half + 1], w[f + 1][2 * half], w[f + 1][2 * half + 1]}, x[f],
          x[f + 1]);
    }
  }
};

template <typename Format, int Octets>
MORAY_INLINE void multiply(const Arguments& a) {
  using Reader = typename Format::Reader;
  constexpr int kRingBytes = Reader::kPlaces * Reader::kPlaceBytes;
  extern __shared__ float4 rings[];  // [warp], and afterwards each warp's sums
  const Product& p = a.product;
  const int lane = threadIdx.x % 32, warp = same_in_warp(threadIdx.x / 32), splits = a.splits.divisor;
  const int strip = blockIdx.x * a.strips + a.splits.divide(warp), split = warp - a.splits.divide(warp) * splits;
  const int begin = split * a.chunks_each,
            chunks = strip * kStripRows < p.rows ? min(a.chunks_each, p.chunks - begin) : 0;

  if (p.counts && !a.routed_earlier) wait_for_inputs();
  const Work work = find_work(p, 8 * Octets);
  if (work.first < 0) return;

  Reader reader(p.weights_of(work.expert), strip, begin, lane, shared_address(rings) + warp * kRingBytes);
#pragma unroll
  for (int place = 0; place < Reader::kPlaces; ++place) {
    reader.request(place < chunks, place);
    commit_copies();
  }
  const Epilogue epilogue(p, work.expert, strip * kStripRows + lane / 4 * 2);
  Activations<Format, Octets> x(p, work, begin, lane);
  begin_long_kernel();
  x.request(0);

  // Issuing instructions is the limit, so a whole turn is unrolled, and its addresses are constants.
  float sums[Octets][4] = {};
#pragma unroll 1
  for (int left = chunks; left > 0; left -= Reader::kPlaces) {
    reader.turn();
#pragma unroll
    for (int place = 0; place < Reader::kPlaces; ++place) {
      if (place >= left) break;
      x.request(place + 1);
      uint32_t weights[4][4];
      wait_for_copies<Reader::kPlaces - 1>();
      __syncwarp();
      reader.read(weights, place);
      __syncwarp();
      reader.request(place + Reader::kPlaces < left, place);
      commit_copies();
      x.multiply(sums, weights, place);
    }
    x.turn();
  }

  static_assert(Octets * 32 * sizeof(float4) <= kRingBytes);
  const auto sums_of = [&](int of_warp, int octet) -> float4& {
    return rings[of_warp * kRingBytes / 16 + octet * 32 + lane];
  };
  __syncwarp();
#pragma unroll
  for (int octet = 0; octet < Octets; ++octet) {
    sums_of(warp, octet) = as_float4(sums[octet]);
  }
  __syncthreads();
#pragma unroll
  for (int octet = 0; octet < Octets; ++octet) {
    if (min(octet, splits - 1) != split) continue;
    float4 total{};
#pragma unroll 4
    for (int other = warp - split; other < warp - split + splits; ++other) {
      total = total + sums_of(other, octet);
    }
    const int even_token = __shfl_sync(kAllLanes, x.output_rows[octet], lane % 4 * 8);
    const int odd_token = __shfl_sync(kAllLanes, x.output_rows[octet], lane % 4 * 8 + 4);
    with_epilogue_kind(p, [&](auto kind) {
      epilogue.store(kind, p, even_token, total.x, total.z);
      epilogue.store(kind, p, odd_token, total.y, total.w);
    });
  }
}

template <typename Format, int Octets>
__global__ void __launch_bounds__(32 * kMaxWarps, Octets == 1 && Format::Reader::kPlaces == 8 ? 2 : 1)
    kernel(const __grid_constant__ Arguments a) {
  multiply<Format, Octets>(a);
}

// A block takes `strips` strips and `tokens` tokens, with `splits` warps to a strip. Asking for more shared memory than
// the rings need limits the blocks on a multiprocessor.
template <typename Format>
void run(MORAY_PRODUCT_PARAMETERS, int tokens, int strips, int splits, bool routed_earlier, int least_shared_bytes) {
  using Reader = typename Format::Reader;
  MORAY_REQUIRE(strips >= 1 && splits >= 1 && strips * splits <= kMaxWarps)
      << "a block has 1 to " << kMaxWarps << " warps";
  const Product p = describe_product<Format>(MORAY_PRODUCT_ARGUMENTS);
  const int warps = strips * splits, token_blocks = p.counts ? p.outputs : ceil_div(p.outputs, tokens);
  MORAY_REQUIRE(token_blocks <= 65535) << "too many tokens for the direct product";
  with_constant<8, 16, 32>(tokens, "token tiles of", [&](auto constant) {
    launch(kernel<Format, decltype(constant)::value / 8>, dim3(ceil_div(rows, strips * kStripRows), token_blocks),
           32 * warps, std::max(least_shared_bytes, warps * Reader::kPlaces * Reader::kPlaceBytes),
           Arguments{p, strips, splits, ceil_div(p.chunks, splits), routed_earlier});
  });
}

}  // namespace moray::direct
