// The product for few tokens. Each weight is used once, so it goes from memory straight to registers.
//
// Latency is the cost here, not arithmetic: a strip's depth is shared out among several warps so that all
// of a small matrix is requested at once, and their sums meet in shared memory.
#include "product.cuh"

namespace moray {
namespace {

constexpr int kMaxWarps = 16;

struct Arguments {
  Product product;
  int splits;  // warps that share a strip
};

// The assignments of one block: up to `capacity` entries of one expert's list.
struct Work {
  int expert, first, count;
};

MORAY_INLINE Work find_work(const Product& p, int capacity) {
  if (!p.counts) return {0, int(blockIdx.y) * capacity, min(capacity, p.outputs - int(blockIdx.y) * capacity)};
  // There is a block for every assignment, and the one that heads a run of `capacity` does the whole run.
  const int2 place = p.places[blockIdx.y];
  return {place.x, place.y, place.y % capacity ? 0 : min(capacity, p.counts[place.x] - place.y)};
}

template <typename Format, int Octets>
__global__ void __launch_bounds__(32 * kMaxWarps) direct_kernel(Arguments arguments) {
  constexpr int kBatch = Format::kChunksInRegisters;
  extern __shared__ float4 partial_sums[];  // [warp][octet][lane]
  const Product& p = arguments.product;
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, splits = arguments.splits, split = warp % splits;
  const int strip = blockIdx.x * (blockDim.x / 32 / splits) + warp / splits;
  const int chunks = strip * kStripRows < p.rows ? ceil_div(p.depth, kChunkDepth) : 0;

  if (p.counts) begin_long_kernel();  // the expert is known only now
  const Work work = find_work(p, 8 * Octets);
  if (work.count == 0) return;

  typename Format::Share shares[kBatch];
  const auto request_weights = [&](int first_chunk) {
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int chunk = first_chunk + i * splits;
      if (chunk < chunks) shares[i] = Format::from_global(p.weights_of(work.expert), strip, chunk, lane);
    }
  };
  request_weights(split);
  const Epilogue epilogue(p, work.expert, strip * kStripRows + lane / 4 * 2);
  if (!p.counts) begin_long_kernel();

  // Lane 4g+t feeds token g of each octet.
  int output_rows[Octets];
  const bf16* inputs[Octets];
#pragma unroll
  for (int octet = 0; octet < Octets; ++octet) {
    const int token = 8 * octet + lane / 4;
    output_rows[octet] = token < work.count ? p.output_row(work.expert, work.first + token) : -1;
    inputs[octet] = p.x[max(output_rows[octet], 0) / p.fan_out];
  }

  float sums[Octets][4] = {};
  for (int first_chunk = split; first_chunk < chunks; first_chunk += kBatch * splits) {
    if (first_chunk != split) request_weights(first_chunk);
    constexpr int kTogether = Octets == 1 ? kBatch : 2;  // chunks whose activations are requested at once
#pragma unroll
    for (int base = 0; base < kBatch; base += kTogether) {
      uint4 x[kTogether][Octets][2];
#pragma unroll
      for (int i = 0; i < kTogether; ++i) {
#pragma unroll
        for (int piece = 0; piece < 2 * Octets; ++piece) {
          const int column = (first_chunk + (base + i) * splits) * kChunkDepth + share_depth<Format>(lane, piece % 2);
          const bool valid = output_rows[piece / 2] >= 0 && column < p.depth;
          x[i][piece / 2][piece % 2] = valid ? load_as<uint4>(inputs[piece / 2] + column) : uint4{};
        }
      }
#pragma unroll
      for (int i = 0; i < kTogether; ++i) {
        if (first_chunk + (base + i) * splits >= chunks) break;
#pragma unroll
        for (int f = 0; f < 4; ++f) {
          uint32_t a[4];
          shares[base + i].fragment(a, f);
#pragma unroll
          for (int octet = 0; octet < Octets; ++octet) {
            mma(sums[octet], a, (&x[i][octet][0].x)[f], (&x[i][octet][1].x)[f]);
          }
        }
      }
    }
  }

#pragma unroll
  for (int octet = 0; octet < Octets; ++octet) {
    partial_sums[(warp * Octets + octet) * 32 + lane] = {sums[octet][0], sums[octet][1], sums[octet][2], sums[octet][3]};
  }
  __syncthreads();
#pragma unroll
  for (int octet = 0; octet < Octets; ++octet) {
    if (octet % splits != split) continue;
    float4 total{};
#pragma unroll 4
    for (int other = warp - split; other < warp - split + splits; ++other) {
      const float4 part = partial_sums[(other * Octets + octet) * 32 + lane];
      total = {total.x + part.x, total.y + part.y, total.z + part.z, total.w + part.w};
    }
    const int even_token = __shfl_sync(kAllLanes, output_rows[octet], lane % 4 * 8);
    const int odd_token = __shfl_sync(kAllLanes, output_rows[octet], lane % 4 * 8 + 4);
    if (even_token >= 0) epilogue.store(p, even_token, total.x, total.z);
    if (odd_token >= 0) epilogue.store(p, odd_token, total.y, total.w);
  }
}

}  // namespace

// A block takes `strips` strips and `tokens` tokens, with `splits` warps to a strip.
void direct_product(MORAY_PRODUCT_PARAMETERS, int tokens, int strips, int splits) {
  const Arguments arguments{describe_product(MORAY_PRODUCT_ARGUMENTS), splits};
  const Product& p = arguments.product;
  const int warps = strips * splits, token_blocks = p.counts ? p.outputs : ceil_div(p.outputs, tokens);
  MORAY_REQUIRE(strips >= 1 && splits >= 1 && warps <= kMaxWarps) << "a block has 1 to " << kMaxWarps << " warps";
  MORAY_REQUIRE(token_blocks <= 65535) << "too many tokens for the direct product";
  with_format(format, [&](auto kind) {
    with_constant<8, 16, 32>(tokens, "token tiles of", [&](auto constant) {
      constexpr int kOctets = decltype(constant)::value / 8;
      launch(direct_kernel<decltype(kind), kOctets>, dim3(ceil_div(rows, strips * kStripRows), token_blocks), 32 * warps,
             warps * kOctets * 32 * sizeof(float4), arguments);
    });
  });
}

}  // namespace moray

MORAY_EXPORT(direct_product);
