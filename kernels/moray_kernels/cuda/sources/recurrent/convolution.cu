// The causal depthwise convolution of width 4, with bias and SiLU. A thread takes eight channels.
#include "../common/rows.cuh"

namespace moray {
namespace {

constexpr int kThreads = 128;
constexpr int kHistory = 3;

struct Arguments {
  Rows<const bf16> x;
  Rows<bf16> out;
  bf16* history;  // [slot][3][channel], oldest first
  const float *weight, *bias;
  int channels, decode_rows;
  const int* slots;
  Pieces runs;  // a thread takes one, of a prefill row

  MORAY_INLINE bf16* kept(int slot, int index) const { return history + (int64_t{slot} * kHistory + index) * channels; }
};

struct Filter {
  float4 taps[8];
  Octet bias;
  uint4 window[kHistory];

  MORAY_INLINE Filter(const Arguments& p, int channel) : bias(Octet::load(p.bias + channel)) {
#pragma unroll
    for (int i = 0; i < 8; ++i) taps[i] = load_as<float4>(p.weight + 4 * (channel + i));
  }

  MORAY_INLINE Octet push(uint4 input) {
    const Octet a = Octet::from(window[0]), b = Octet::from(window[1]), c = Octet::from(window[2]),
                d = Octet::from(input);
    window[0] = window[1], window[1] = window[2], window[2] = input;
    Octet out;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      out[i] = silu(bias[i] + taps[i].x * a[i] + taps[i].y * b[i] + taps[i].z * c[i] + taps[i].w * d[i]);
    }
    return out;
  }
};

__global__ void __launch_bounds__(kThreads) convolve_decode_kernel(Arguments p) {
  const int channel = 8 * (blockIdx.x * kThreads + threadIdx.x);
  Filter filter(p, min(channel, p.channels - 8));
  int slot = p.slots[blockIdx.y];
  if (kHopper && channel < p.channels) {
#pragma unroll
    for (int i = 0; i < kHistory; ++i) prefetch_to_l2(p.kept(slot, i) + channel);
  }
  begin_short_kernel();
  if (channel >= p.channels) return;
  // In a large batch a thread serves several rows, since its weights are more bytes than one row's data.
  for (int token = blockIdx.y; token < p.decode_rows; token += gridDim.y) {
    const int next_slot = p.slots[min(token + int(gridDim.y), p.decode_rows - 1)];
    if (slot == 0) {  // an empty row gets zeros, and costs no more
      store_as(p.out[token] + channel, uint4{});
      slot = next_slot;
      continue;
    }
#pragma unroll
    for (int i = 0; i < kHistory; ++i) filter.window[i] = load_as<uint4>(p.kept(slot, i) + channel);
    filter.push(load_as<uint4>(p.x[token] + channel)).store(p.out[token] + channel);
#pragma unroll
    for (int i = 0; i < kHistory; ++i) store_as(p.kept(slot, i) + channel, filter.window[i]);
    slot = next_slot;
  }
}

__global__ void __launch_bounds__(kThreads) convolve_prefill_kernel(Arguments p) {
  const int channel = 8 * (blockIdx.x * kThreads + threadIdx.x);
  const Pieces::Piece run = p.runs[blockIdx.y];
  const PrefillRow& row = run.row;
  if (channel >= p.channels || !run.exists()) return wait_for_inputs();
  Filter filter(p, channel);
  begin_long_kernel();
  const auto input = [&](int token) {
    if (token >= 0) return load_as<uint4>(p.x[row.first_token + token] + channel);
    return row.has_state ? load_as<uint4>(p.kept(row.slot, kHistory + token) + channel) : uint4{};
  };

#pragma unroll
  for (int i = 0; i < kHistory; ++i) filter.window[i] = input(run.first - kHistory + i);
  for (int base = run.first; base < min(run.first + (1 << p.runs.shift), row.length); base += 8) {
    uint4 inputs[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      inputs[i] = load_as<uint4>(p.x[row.first_token + min(base + i, row.length - 1)] + channel);
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (base + i < row.length) filter.push(inputs[i]).store(p.out[row.first_token + base + i] + channel);
    }
  }
  // Only the first run reads the old history, so its thread is the one that may replace it.
  if (run.first != 0) return;
#pragma unroll
  for (int i = 0; i < kHistory; ++i) filter.window[i] = input(row.length - kHistory + i);
#pragma unroll
  for (int i = 0; i < kHistory; ++i) store_as(p.kept(row.slot, i) + channel, filter.window[i]);
}

}  // namespace

void convolve(Tensor x, Tensor out, Tensor history, Tensor weight, Tensor bias, Tensor slots, MaybeTensor prefill) {
  const int decode_rows = slots.numel();
  const int tokens = x.size(0), channels = x.size(1), blocks = ceil_div(channels, 8 * kThreads);
  MORAY_REQUIRE(channels % 8 == 0 && decode_rows <= tokens)
      << "x must have a row for each token, and channels in eights";
  MORAY_REQUIRE(history.ndim() == 3 && history.size(1) == kHistory && history.size(2) == channels)
      << "the history must have shape [slots, 3, " << channels << "]";
  Arguments arguments{matrix<const bf16>(x, "x", tokens, channels),
                      matrix<bf16>(out, "out", tokens, channels),
                      flat<bf16>(history, "history", 0, 16),
                      flat<const float>(weight, "weight", 4 * channels, 16),
                      flat<const float>(bias, "bias", channels, 16),
                      channels,
                      decode_rows,
                      flat<const int>(slots, "slots", decode_rows)};
  launch(convolve_decode_kernel, dim3(blocks, std::min(decode_rows, 128)), kThreads, 0, arguments);
  if (!prefill.has_value()) return;
  // Short runs end sooner, and long ones read the filters less often.
  arguments.runs = Pieces::of(prefill.value(), tokens <= 768 ? 3 : tokens <= 2048 ? 4 : 5);
  launch(convolve_prefill_kernel, dim3(blocks, arguments.runs.count(tokens)), kThreads, 0, arguments);
}

}  // namespace moray

MORAY_EXPORT(convolve);
