// The product for few tokens. Each weight is used once, so it goes from memory straight to registers.
//
// Latency is the cost here, not arithmetic: a strip's depth is shared out among several warps, whose sums
// meet in shared memory, and what does not fit in registers yet is already on its way to L2. For a dense
// product all that starts while the kernel before is still running.
#pragma once

#include "product.cuh"

namespace moray::direct {

constexpr int kMaxWarps = 16;

struct Arguments {
  Product product;
  int strips;      // in a block
  Divisor splits;  // warps that share a strip
  int chunks_each;
  int chunks_ahead;  // how far the prefetch runs ahead
};

// The assignments of one block: up to `capacity` entries of one expert's list.
struct Work {
  int expert, first, count;
};

MORAY_INLINE Work find_work(const Product& p, int capacity) {
  if (!p.counts) return {0, int(blockIdx.y) * capacity, min(capacity, p.outputs - int(blockIdx.y) * capacity)};
  // There is a block for every assignment, and the one that heads a run of `capacity` does the whole run.
  const int2 place = p.places[blockIdx.y];
  return {place.x, place.y, place.y % capacity ? 0 : capacity};
}

template <typename Format, int Octets>
__global__ void __maxnreg__(Octets == 1 ? 72 : 128) kernel(const __grid_constant__ Arguments a) {
  constexpr int kBatch = Format::kChunksInRegisters, kTogether = Octets == 2 ? 2 : 1;
  extern __shared__ float4 partial_sums[];  // [warp][octet][lane]
  const Product& p = a.product;
  const int lane = threadIdx.x % 32, warp = same_in_warp(threadIdx.x / 32), splits = a.splits.divisor;
  const int strip = blockIdx.x * a.strips + a.splits.divide(warp), split = warp - a.splits.divide(warp) * splits;
  const int begin = split * a.chunks_each, end = strip * kStripRows < p.rows ? min(begin + a.chunks_each, p.chunks) : 0;

  if (p.counts) begin_long_kernel();  // the expert is known only now
  Work work = find_work(p, 8 * Octets);
  if (work.count == 0) return;

  const WeightView weights = p.weights_of(work.expert);
  const typename Format::Reader reader(weights, strip, lane);
  typename Format::Share shares[kBatch];
  const auto request = [&](int first) {
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (first + i < end) shares[i] = reader.from_global(weights, first + i, lane);
    }
  };
  const auto prefetch = [&](int first) {
    if (const int chunk = first + lane / (32 / kBatch); chunk < end) reader.prefetch(chunk);
  };
  request(begin);
  for (int first = begin + kBatch; first <= begin + a.chunks_ahead && first < end; first += kBatch) prefetch(first);
  const Epilogue epilogue(p, work.expert, strip * kStripRows + lane / 4 * 2);
  if (p.counts) {
    work.count = min(work.count, p.counts[work.expert] - work.first);
  } else {
    begin_long_kernel();
  }

  // Lane 4g+t feeds token g of each octet.
  int output_rows[Octets];
  const bf16* inputs[Octets];
#pragma unroll
  for (int octet = 0; octet < Octets; ++octet) {
    const int token = 8 * octet + lane / 4;
    output_rows[octet] = token < work.count ? p.output_row(work.expert, work.first + token) : -1;
    inputs[octet] = p.x[p.input_row(max(output_rows[octet], 0))];
  }

  float sums[Octets][4] = {};
#pragma unroll 1
  for (int first = begin; first < end; first += kBatch) {
    if (a.chunks_ahead) prefetch(first + kBatch + a.chunks_ahead);
#pragma unroll
    for (int base = 0; base < kBatch; base += kTogether) {
      uint4 x[kTogether][Octets][2];
#pragma unroll
      for (int i = 0; i < kTogether * Octets * 2; ++i) {
        const int c = i / (2 * Octets), octet = i / 2 % Octets;
        const int column = (first + base + c) * kChunkDepth + Format::share_depth(lane, i % 2);
        x[c][octet][i % 2] = output_rows[octet] >= 0 && column < p.depth ? load_as<uint4>(inputs[octet] + column) : uint4{};
      }
#pragma unroll
      for (int c = 0; c < kTogether; ++c) {
        if (first + base + c >= end) break;
#pragma unroll
        for (int f = 0; f < 4; ++f) {
          uint32_t fragment[4];
          shares[base + c].fragment(fragment, f);
#pragma unroll
          for (int octet = 0; octet < Octets; ++octet) mma(sums[octet], fragment, (&x[c][octet][0].x)[f], (&x[c][octet][1].x)[f]);
        }
      }
    }
    request(first + kBatch);
  }

#pragma unroll
  for (int octet = 0; octet < Octets; ++octet) {
    partial_sums[(warp * Octets + octet) * 32 + lane] = {sums[octet][0], sums[octet][1], sums[octet][2], sums[octet][3]};
  }
  __syncthreads();
#pragma unroll
  for (int octet = 0; octet < Octets; ++octet) {
    if (min(octet, splits - 1) != split) continue;
    float4 total{};
#pragma unroll 4
    for (int other = warp - split; other < warp - split + splits; ++other) {
      const float4 part = partial_sums[(other * Octets + octet) * 32 + lane];
      total = {total.x + part.x, total.y + part.y, total.z + part.z, total.w + part.w};
    }
    const int even_token = __shfl_sync(kAllLanes, output_rows[octet], lane % 4 * 8);
    const int odd_token = __shfl_sync(kAllLanes, output_rows[octet], lane % 4 * 8 + 4);
    with_epilogue_kind(p, [&](auto kind) {
      epilogue.store(kind, p, even_token, total.x, total.z);
      epilogue.store(kind, p, odd_token, total.y, total.w);
    });
  }
}

// A block takes `strips` strips and `tokens` tokens, with `splits` warps to a strip.
template <typename Format>
void run(MORAY_PRODUCT_PARAMETERS, int tokens, int strips, int splits, int batches_ahead) {
  MORAY_REQUIRE(strips >= 1 && splits >= 1 && strips * splits <= kMaxWarps) << "a block has 1 to " << kMaxWarps << " warps";
  const Product p = describe_product<Format>(MORAY_PRODUCT_ARGUMENTS);
  const int warps = strips * splits, token_blocks = p.counts ? p.outputs : ceil_div(p.outputs, tokens);
  MORAY_REQUIRE(token_blocks <= 65535) << "too many tokens for the direct product";
  const Arguments arguments{p, strips, splits, ceil_div(p.chunks, splits), batches_ahead * Format::kChunksInRegisters};
  with_constant<8, 16, 32>(tokens, "token tiles of", [&](auto constant) {
    constexpr int kOctets = decltype(constant)::value / 8;
    launch(kernel<Format, kOctets>, dim3(ceil_div(rows, strips * kStripRows), token_blocks), 32 * warps,
           warps * kOctets * 32 * sizeof(float4), arguments);
  });
}

}  // namespace moray::direct
