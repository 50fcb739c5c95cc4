// A single token by one matrix. The grid is (runs of strips, 1, parts of the depth).
#ifdef MORAY_HOPPER
#include "block.cuh"
#include "formats.cuh"

namespace moray::single {
namespace {

struct DenseArguments {
  WeightMaps maps, companion_maps;
  Product product, companion;  // the second is a small bfloat16 matrix with the same x
  Plan plan, companion_plan;
  int blocks;  // any after these take the companion
  Norm norm;
  bool is_short;    // too short for the next kernel to start in its time
  int last_chunks;  // of a warp's run, beside which the next kernel starts; 0 for all
};

// Waits for the kernel before, and ends with the block synchronised.
MORAY_INLINE void wait_and_take_inputs(const DenseArguments& a, const Product& p, bf16* inputs, int first_chunk,
                                       int chunks) {
  const auto wait = [&] {
    wait_for_inputs();
    if (!a.last_chunks) admit_next_kernel();
  };
  const auto norm = [&](const auto& normalizer) {
    wait();
    normalizer.run(chunks);
  };
  if (a.norm.weight && p.depth <= 8 * blockDim.x) return norm(Normalizer<1>(a.norm, p.x.data, p.depth, inputs));
  if (a.norm.weight) return norm(Normalizer<Norm::kMaxOctets>(a.norm, p.x.data, p.depth, inputs));
  const int first_column = first_chunk * kChunkDepth;
  Copier copier(p.x.data + first_column, p.depth - first_column, shared_address(inputs), chunks);
  wait();
  copier.request();
  wait_for_copies<0>();
  __syncthreads();
}

template <typename Format>
MORAY_INLINE void multiply(const DenseArguments& a, const WeightMaps& maps, const Product& p, const Plan& plan,
                           int block, Signals& signals) {
  const Warp warp(p, plan, block);
  const int block_chunks = plan.shares.divisor * plan.chunks_each, first_chunk = blockIdx.z * block_chunks,
            own_chunk = warp.share * plan.chunks_each;
  bf16* inputs = reinterpret_cast<bf16*>(block_memory() + plan.inputs_offset);
  Run<Format> run = warp.run<Format>(maps, plan, signals, first_chunk + own_chunk, p.chunks);
  run.start(Stage<Format>::origin(p, 0, warp.strip), shared_address(inputs) + own_chunk * kChunkBytes, warp.lane);
  for (const float* vector : {p.row_scales, p.bias}) {
    if (vector && warp.first_row() < p.rows) prefetch_to_l2(vector + warp.first_row());
  }
  const Destination destination(p, warp, 0);
  const Meeting meeting(plan, warp, signals.doorbell);

  wait_and_take_inputs(a, p, inputs, first_chunk, min(block_chunks, p.chunks));
  const Epilogue epilogue(p, 0, warp.first_row());  // Not sooner: the norm would push it out of the registers.
  if (meeting.gather(run.multiply(warp.lane, plan.in_order, a.last_chunks)))
    destination.store(p, epilogue, meeting.total());
}

template <typename Format>
__global__ void __maxnreg__(kRegisters) dense_kernel(const __grid_constant__ DenseArguments a) {
  __shared__ Signals signals;
  if (a.is_short) admit_next_kernel();
  if (blockIdx.x < a.blocks) return multiply<Format>(a, a.maps, a.product, a.plan, blockIdx.x, signals);
  multiply<Bf16>(a, a.companion_maps, a.companion, a.companion_plan, blockIdx.x - a.blocks, signals);
}

// Its blocks divide the memory of the others' rings in their own way. Returns how many it needs.
int add_companion(DenseArguments& a, Tensor weights, Tensor x, Tensor out, int strips, int splits) {
  constexpr int kChunks = Stage<Bf16>::kGroupChunks;
  a.companion = describe_operands<Bf16>(weights, out.size(1), {}, {}, Activation::kNone, 0, 0, x, out);
  const int room = a.plan.inputs_offset / (kChunks * Stage<Bf16>::kBytesPerChunk), warps = strips * splits;
  MORAY_REQUIRE(strips >= 1 && splits >= 1 && warps <= std::min(a.plan.strips * a.plan.shares.divisor, room) &&
                a.companion.outputs == 1)
      << "the companion does not fit";
  a.companion_maps = Stage<Bf16>::describe(a.companion, kChunks);
  a.companion_plan = {strips,
                      splits,
                      ceil_div(a.product.chunks, splits),
                      room / warps,
                      kChunks,
                      a.plan.inputs_offset,
                      a.plan.sums_offset};
  return ceil_div(a.companion.rows, strips * kStripRows);
}

template <typename Format>
void run_dense(MORAY_OPERAND_PARAMETERS, MORAY_NORM_PARAMETERS, MaybeTensor companion, MaybeTensor companion_out,
               int companion_strips, int companion_splits, bool is_short, int last_chunks, MORAY_SHAPE_PARAMETERS) {
  const Shape shape = describe_shape(MORAY_SHAPE_ARGUMENTS);
  const Product p = describe_operands<Format>(MORAY_OPERAND_ARGUMENTS);
  MORAY_REQUIRE(p.experts == 1) << "a stack of experts needs routing";
  MORAY_REQUIRE(p.outputs == 1 && x.size(0) == 1) << "x and out must have one row";
  MORAY_REQUIRE(blocks == 1 || !(norm_weight.has_value() || companion.has_value()))
      << "a cluster takes no norm or companion";
  const int chunks_each = ceil_div(p.chunks, splits * blocks);
  DenseArguments a{};
  a.plan = shape.plan<Format>(splits, chunks_each, std::min(splits * chunks_each, p.chunks));
  a.maps = Stage<Format>::describe(p, a.plan.stage_chunks), a.product = p;
  a.is_short = is_short, a.last_chunks = last_chunks;
  a.blocks = ceil_div(rows, strips * kStripRows);
  a.norm = describe_norm(p.depth, 32 * warps, MORAY_NORM_ARGUMENTS);
  const int more = companion.has_value() ? add_companion(a, companion.value(), x, companion_out.value(),
                                                         companion_strips, companion_splits)
                                         : 0;
  shape.launch(dense_kernel<Format>, a.blocks + more, 1, a);
}

}  // namespace

#define MORAY_EXPORT_FORMAT(name, ...) TVM_FFI_DLL_EXPORT_TYPED_FUNC(single_##name, (run_dense<__VA_ARGS__>));
MORAY_FOR_EACH_FORMAT(MORAY_EXPORT_FORMAT)

}  // namespace moray::single
#endif
