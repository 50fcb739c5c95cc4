// An expert layer for a single token, after its router's logits. Nothing is listed, and nothing is left to add up:
// each block of the up product chooses the experts for itself, and one of the down product takes its rows from all.
#ifdef MORAY_HOPPER
#include "block.cuh"
#include "chooser.cuh"
#include "formats.cuh"

namespace moray::single {
namespace {

// What the up product leaves for the down product.
struct Choices {
  int experts[32];
  float weights[32];
  float gate;
};

struct UpArguments {
  WeightMaps maps;
  Product product;
  Plan plan;
  Scoring scoring;
  Choices* choices;
};

// By one warp of the grid. The down product reads the experts as soon as it is admitted, and the rest after its wait.
MORAY_INLINE void publish(const Chooser& chooser, Choices& choices, int lane) {
  choices.experts[lane] = chooser.expert_of(lane);
  const float gate = chooser.scoring.gate_of(0);
  __threadfence();
  __syncwarp();
  admit_next_kernel();
  choices.weights[lane] = chooser.weigh(gate);
  if (lane == 0) choices.gate = gate;
}

// The grid is (runs of strips, choices). A shared expert's blocks fill their rings before the logits are there.
template <typename Format>
__global__ void __maxnreg__(kRegisters) up_kernel(const __grid_constant__ UpArguments a) {
  __shared__ Signals signals;
  __shared__ Chooser::Shared chooser_memory;
  const Product& p = a.product;
  const Warp warp(p, a.plan, blockIdx.x);
  const int choice = blockIdx.y, first_chunk = warp.share * a.plan.chunks_each;
  const uint32_t inputs = shared_address(block_memory() + a.plan.inputs_offset);
  Run<Format> run = warp.run<Format>(a.maps, a.plan, signals, first_chunk, p.chunks);
  const auto start = [&](int expert) {
    run.start(Stage<Format>::origin(p, expert, warp.strip), inputs + first_chunk * kChunkBytes, warp.lane);
  };
  Copier copier(p.x.data, p.depth, inputs, p.chunks);
  const Destination destination(p, warp, choice);
  const Meeting meeting(a.plan, warp, signals.doorbell);

  int expert = a.scoring.shared_expert(choice);
  if (choice >= a.scoring.top_k) {
    start(expert);
    begin_long_kernel();
    copier.request();
    wait_for_copies<0>();
    __syncthreads();
  } else {
    const Chooser chooser(a.scoring, chooser_memory);
    const bool publishes = blockIdx.x == gridDim.x - 1 && choice == 0;  // its last warp often has no rows
    wait_for_inputs();
    const float2 logit = chooser.fetch_logit();
    copier.request();
    if (!publishes) admit_next_kernel();
    chooser.choose(logit);
    wait_for_copies<0>();
    __syncthreads();
    start(expert = chooser.expert_of(choice));
    if (publishes && warp.index == blockDim.x / 32 - 1) publish(chooser, *a.choices, warp.lane);
  }
  const Epilogue epilogue(p, expert, warp.first_row());
  if (meeting.gather(run.multiply(warp.lane, a.plan.in_order))) destination.store(p, epilogue, meeting.total());
}

struct DownArguments {
  WeightMaps maps;
  Product product;
  Plan plan;
  Divisor splits;  // a strip's shares are [choice][split]
  int choice_count, choices_each;
  const Choices* choices;
  const bf16* shared;  // the result of an expert that is not in the stack; may be null
  int* random_draw;    // the same
  bool is_short;
};

// The grid is (runs of strips, 1, parts of the choices).
template <typename Format>
__global__ void __maxnreg__(kRegisters) down_kernel(const __grid_constant__ DownArguments a) {
  __shared__ Signals signals;
  if (a.is_short) admit_next_kernel();
  const Product& p = a.product;
  const Warp warp(p, a.plan, blockIdx.x);
  const int own = a.splits.divide(warp.share), split = warp.share - own * a.splits.divisor;
  const bool exists = warp.works && blockIdx.z * a.choices_each + own < a.choice_count;
  const int choice = exists ? blockIdx.z * a.choices_each + own : 0, expert = __ldcg(a.choices->experts + choice);
  const int chunks = exists ? p.chunks : 0, first_chunk = split * a.plan.chunks_each;
  const uint32_t inputs = shared_address(block_memory() + a.plan.inputs_offset) + own * p.chunks * kChunkBytes;
  Run<Format> run = warp.run<Format>(a.maps, a.plan, signals, first_chunk, chunks);
  // The warps that multiply a row of x also fetch it.
  Copier copier(p.x[choice], p.depth, inputs, chunks, 32 * (warp.strip_here * a.splits.divisor + split) + warp.lane,
                32 * a.plan.strips * a.splits.divisor);
  const Destination destination(p, warp, 0);
  run.start(Stage<Format>::origin(p, expert, warp.strip), inputs + first_chunk * kChunkBytes, warp.lane);
  const Epilogue epilogue(p, expert, warp.first_row());
  const Meeting meeting(a.plan, warp, signals.doorbell);

  begin_long_kernel();
  copier.request();
  const float weights = __ldcg(a.choices->weights + warp.lane), gate = __ldcg(&a.choices->gate);
  const uint32_t shared =
      a.shared && destination.target ? __ldcg(reinterpret_cast<const uint32_t*>(a.shared + warp.first_row())) : 0;
  wait_for_copies<0>();
  __syncthreads();

  float2 sums = run.multiply(warp.lane, a.plan.in_order);
  const float2 scale = epilogue.scale, bias = split == 0 ? epilogue.bias : float2{};
  const float weight = __shfl_sync(kAllLanes, weights, choice);
  sums = {fmaf(sums.x, scale.x, bias.x), fmaf(sums.y, scale.y, bias.y)};
  sums = a.plan.in_order ? unpack(pack(sums.x, sums.y)) : float2{sums.x * weight, sums.y * weight};
  if (!meeting.gather(exists ? sums : float2{})) return;
  sums = {gate * unpack(shared).x, gate * unpack(shared).y};
  if (a.plan.in_order) {
    sums = meeting.weighted_total(sums, weights, a.choice_count);
  } else {
    const float2 total = meeting.total();
    sums = {sums.x + total.x, sums.y + total.y};
  }
  if (!destination.target) return;
  store_as(static_cast<bf16*>(destination.target), pack(sums.x, sums.y));
  if (a.random_draw && warp.first_row() == 0) atomicAdd(a.random_draw, 1);
}

Choices* as_choices(Tensor words) {
  return reinterpret_cast<Choices*>(flat<int>(words, "choices", sizeof(Choices) / 4));
}

// `out` has a row for each choice.
template <typename Format>
void run_up(MORAY_OPERAND_PARAMETERS, MORAY_SCORING_PARAMETERS, Tensor choices, MORAY_SHAPE_PARAMETERS) {
  const Shape shape = describe_shape(MORAY_SHAPE_ARGUMENTS);
  const Product p = describe_operands<Format>(MORAY_OPERAND_ARGUMENTS);
  const Scoring scoring = describe_scoring(MORAY_SCORING_ARGUMENTS);
  MORAY_REQUIRE(logits.size(0) == 1 && x.size(0) == 1 && p.outputs == scoring.choices() &&
                p.experts == experts + shared)
      << "the logits, the experts, x and out do not fit together";
  MORAY_REQUIRE(blocks == 1 && warps >= Chooser::kLeastWarps && 32 * warps >= experts)
      << "the up product takes no cluster, and needs a thread for each expert";
  const Plan plan = shape.plan<Format>(splits, ceil_div(p.chunks, splits), p.chunks);
  shape.launch(up_kernel<Format>, ceil_div(rows, strips * kStripRows), p.outputs,
               UpArguments{Stage<Format>::describe(p, plan.stage_chunks), p, plan, scoring, as_choices(choices)});
}

// It must be the next kernel after run_up(), whose `out` is this `x`.
template <typename Format>
void run_down(MORAY_OPERAND_PARAMETERS, Tensor choices, MaybeTensor shared, MaybeTensor random_draw, bool is_short,
              MORAY_SHAPE_PARAMETERS) {
  const Shape shape = describe_shape(MORAY_SHAPE_ARGUMENTS);
  const Product p = describe_operands<Format>(MORAY_OPERAND_ARGUMENTS);
  const int count = x.size(0), each = ceil_div(count, blocks);
  MORAY_REQUIRE(p.outputs == 1 && p.out.data && activation == Activation::kNone && count <= 32)
      << "the down product has one row of bfloat16 from up to 32 experts, and no activation";
  MORAY_REQUIRE(!in_order || splits == 1) << "results that are added in order cannot be split";
  const Plan plan = shape.plan<Format>(each * splits, ceil_div(p.chunks, splits), each * p.chunks);
  shape.launch(
      down_kernel<Format>, ceil_div(rows, strips * kStripRows), 1,
      DownArguments{Stage<Format>::describe(p, plan.stage_chunks), p, plan, splits, count, each, as_choices(choices),
                    shared.has_value() ? matrix<const bf16>(shared.value(), "shared", 1, rows).data : nullptr,
                    flat<int>(random_draw, "random_draw", 1), is_short});
}

}  // namespace

#define MORAY_EXPORT_FORMAT(name, ...)                                    \
  TVM_FFI_DLL_EXPORT_TYPED_FUNC(single_up_##name, (run_up<__VA_ARGS__>)); \
  TVM_FFI_DLL_EXPORT_TYPED_FUNC(single_down_##name, (run_down<__VA_ARGS__>));
MORAY_FOR_EACH_FORMAT(MORAY_EXPORT_FORMAT)

}  // namespace moray::single
#endif
