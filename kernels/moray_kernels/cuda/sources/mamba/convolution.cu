// The causal depthwise convolution of width 4, with bias and SiLU. A thread takes eight channels.
#include "../common/numbers.cuh"

namespace moray {
namespace {

constexpr int kThreads = 128;
constexpr int kHistory = 3;
constexpr int kRunTokens = 32;  // what one thread takes of a prefill row at a time

struct Arguments {
  Rows<const bf16> x;
  Rows<bf16> out;
  bf16* history;  // [slot][3][channel], oldest first
  const float *weight, *bias;
  int channels, decode_rows;
  const int* slots;
  const PrefillRow* prefill;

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
#pragma unroll
    for (int i = 0; i < kHistory; ++i) filter.window[i] = load_as<uint4>(p.kept(slot, i) + channel);
    filter.push(load_as<uint4>(p.x[token] + channel)).store(p.out[token] + channel);
#pragma unroll
    for (int i = 0; i < kHistory; ++i) store_as(p.kept(slot, i) + channel, filter.window[i]);
    slot = next_slot;
  }
}

__global__ void __launch_bounds__(kThreads) convolve_prefill_kernel(Arguments p) {
  begin_long_kernel();
  const int channel = 8 * (blockIdx.x * kThreads + threadIdx.x);
  const PrefillRow row = p.prefill[blockIdx.z];
  if (channel >= p.channels || blockIdx.y * kRunTokens >= row.length) return;
  Filter filter(p, channel);
  const auto input = [&](int token) {
    if (token >= 0) return load_as<uint4>(p.x[row.first_token + token] + channel);
    return row.has_state ? load_as<uint4>(p.kept(row.slot, kHistory + token) + channel) : uint4{};
  };

  for (int first = blockIdx.y * kRunTokens; first < row.length; first += gridDim.y * kRunTokens) {
#pragma unroll
    for (int i = 0; i < kHistory; ++i) filter.window[i] = input(first - kHistory + i);
    for (int base = first; base < min(first + kRunTokens, row.length); base += 8) {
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
  }
  // Only the first run reads the old history, so its thread is the one that may replace it.
  if (blockIdx.y != 0) return;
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
  arguments.prefill = prefill_rows(prefill.value());
  // One long row among many short ones would otherwise launch mostly empty blocks.
  const int rows = prefill.value().size(0), covered = std::min(tokens, 8 * ceil_div(tokens, rows));
  launch(convolve_prefill_kernel, dim3(blocks, ceil_div(covered, kRunTokens), rows), kThreads, 0, arguments);
}

}  // namespace moray

MORAY_EXPORT(convolve);
