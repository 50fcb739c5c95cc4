// An activation on its own, for products that cuBLAS computed.
#include "activation.cuh"

namespace moray {
namespace {

struct Arguments {
  Rows<const bf16> x;
  Rows<bf16> out;
  int width;
  Activation activation;
};

__global__ void __launch_bounds__(256) activate_kernel(Arguments p) {
  begin_short_kernel();
  const int token = blockIdx.x, column = 8 * (blockIdx.y * blockDim.x + threadIdx.x);
  if (column >= p.width) return;
  Octet result;
  if (p.activation.gated()) {
    const Octet pairs[2] = {Octet::load(p.x[token] + 2 * column), Octet::load(p.x[token] + 2 * column + 8)};
#pragma unroll
    for (int i = 0; i < 8; ++i) result[i] = p.activation.gate(pairs[i / 4][i % 4 * 2], pairs[i / 4][i % 4 * 2 + 1]);
  } else {
    const Octet x = Octet::load(p.x[token] + column);
#pragma unroll
    for (int i = 0; i < 8; ++i) result[i] = p.activation.plain(x[i]);
  }
  result.store(p.out[token] + column);
}

}  // namespace

void activate(int kind, double limit, double alpha, Tensor x, Tensor out) {
  const Activation activation = Activation::of(kind, limit, alpha);
  const int tokens = out.size(0), width = out.size(1);
  MORAY_REQUIRE(width % 8 == 0) << "an activation's width must be a multiple of 8";
  const Arguments arguments{matrix<const bf16>(x, "x", tokens, activation.gated() ? 2 * width : width),
                            matrix<bf16>(out, "out", tokens, width), width, activation};
  launch(activate_kernel, dim3(tokens, ceil_div(width, 8 * 256)), 256, 0, arguments);
}

}  // namespace moray

MORAY_EXPORT(activate);
