// Makes a token's coarse logits exact wherever one could be the largest.
//
// A coarse logit is off by at most its row's radius times the length of x. So the largest exact logit reaches a bar:
// the most that any row is sure to have. Few rows can reach it too, and only those are read in full.
#include "../common/numbers.cuh"

namespace moray {
namespace {

constexpr int kParts = 64, kPartThreads = 512;

// Each part of the rows has its own bar.
struct Bounds {
  float bars[kParts], length;
};

struct Arguments {
  Rows<const bf16> weights;
  const bf16* x;
  const float* radii;
  float* logits;
  Bounds* bounds;
  int rows, depth;
};

__global__ void __launch_bounds__(kPartThreads) shortlist_bound_kernel(Arguments p) {
  const int first = blockIdx.x * kPartThreads + threadIdx.x;
  if (8 * first < p.rows) prefetch_to_l2(p.radii + 8 * first);
  begin_short_kernel();
  float squares = 0;
  for (int column = 8 * threadIdx.x; column < p.depth; column += 8 * kPartThreads) {
    const Octet values = Octet::load(p.x + column);
    squares += values.dot(values);
  }
  const float length = sqrtf(reduce_block(squares) + 1e-30f);  // which covers squares that underflow
  float bar = -INFINITY;
#pragma unroll 8
  for (int row = first; row < p.rows; row += kParts * kPartThreads) {
    bar = fmaxf(bar, p.logits[row] - length * p.radii[row]);
  }
  bar = reduce_block(bar, Max{}, -INFINITY);
  if (threadIdx.x == 0) p.bounds->bars[blockIdx.x] = bar;
  if (threadIdx.x == 0 && blockIdx.x == 0) p.bounds->length = length;
}

// One chain of products in the tensor core's own order, so it has the bits of a batch-invariant product.
MORAY_INLINE float exact_logit(const Arguments& p, int row) {
  extern __shared__ __align__(16) uint8_t memory[];
  const uint32_t weights = shared_address(memory), x = weights + p.depth * sizeof(bf16);
  __syncwarp();
  for (int column = 8 * threadIdx.x; column < p.depth; column += 8 * 32) {
    copy_async(weights + 2 * column, p.weights[row] + column), copy_async(x + 2 * column, p.x + column);
  }
  commit_copies(), wait_for_copies<0>();
  __syncwarp();
  float sums[4] = {};
#pragma unroll 4
  for (int offset = threadIdx.x / 8 * 16; offset < 2 * p.depth; offset += 64) {
    uint32_t a[4], b[4];  // The row fills the one operand, and x the other.
    load_matrices(a, weights + offset), load_matrices(b, x + offset);
    mma(sums, {a[0], a[0], a[1], a[1]}, b[0], b[1]);
    mma(sums, {a[2], a[2], a[3], a[3]}, b[2], b[3]);
  }
  return sums[0];
}

// A block is one warp. Its lanes' rows lie far apart, since the likely tokens are often neighbours.
__global__ void __launch_bounds__(32) shortlist_refine_kernel(Arguments p) {
  const int lane = threadIdx.x, first = 4 * (lane * gridDim.x + blockIdx.x);
  begin_long_kernel();
  const float length = p.bounds->length;
  const float bar = reduce_lanes(fmaxf(p.bounds->bars[lane], p.bounds->bars[lane + 32]), Max{});
  uint32_t listed = 0;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int row = min(first + i, p.rows - 1);
    listed |= ((row == first + i) & !(p.logits[row] + length * p.radii[row] < bar)) << i;  // NaN is listed too
  }
  while (const uint32_t lanes = __ballot_sync(kAllLanes, listed)) {
    const int owner = __ffs(lanes) - 1, row = __shfl_sync(kAllLanes, first + __ffs(listed) - 1, owner);
    const float logit = exact_logit(p, row);
    if (lane == owner) p.logits[row] = logit, listed &= listed - 1;
  }
}

}  // namespace

// Of the first rows only, as many as there are radii.
void shortlist(Tensor weights, Tensor x, Tensor radii, Tensor logits, Tensor bounds) {
  const int rows = radii.numel(), depth = x.numel();
  MORAY_REQUIRE(depth % 32 == 0 && rows <= weights.size(0)) << "the weights, x and the radii do not fit together";
  const Arguments p{matrix<const bf16>(weights, "weights", weights.size(0), depth),
                    flat<const bf16>(x, "x", depth, 16),
                    flat<const float>(radii, "radii", rows),
                    flat<float>(logits, "logits", rows),
                    reinterpret_cast<Bounds*>(flat<float>(bounds, "bounds", sizeof(Bounds) / sizeof(float))),
                    rows,
                    depth};
  launch(shortlist_bound_kernel, kParts, kPartThreads, 0, p);
  launch(shortlist_refine_kernel, ceil_div(rows, 4 * 32), 32, 2 * depth * sizeof(bf16), p);
}

}  // namespace moray

MORAY_EXPORT(shortlist);
