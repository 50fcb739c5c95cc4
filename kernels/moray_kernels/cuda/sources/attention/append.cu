// Getting a step's keys and values into the cache, and what prefill attention needs around FlashInfer.
#include "cache.cuh"

namespace moray {
namespace {

struct AppendArguments {
  Rows<bf16> q, k;
  Rows<const bf16> v;
  KvCache cache;
  const int *slots, *positions;
  int heads, stored_tokens;  // later tokens are rotated, but not stored
  const float* frequencies;  // null: no RoPE
  float magnitude;
};

// One block for each token. A thread takes eight elements of a head, and their partners half a head on.
template <typename Kv>
__global__ void __launch_bounds__(512) append_kernel(AppendArguments p) {
  __shared__ __align__(16) float cosines[64], sines[64];
  const int token = blockIdx.x, half = p.cache.head_size / 2, threads_a_head = half / 8;
  const float frequency = p.frequencies && threadIdx.x < half ? p.frequencies[threadIdx.x] : 0;
  admit_next_kernel();
  const int slot = p.slots[token], position = p.positions[token];
  const int64_t place = token < p.stored_tokens ? p.cache.offset_of_position(slot, 0, position) : 0;
  if (p.frequencies && threadIdx.x < half) {
    float sine, cosine;
    sincosf(position * frequency, &sine, &cosine);
    cosines[threadIdx.x] = cosine * p.magnitude, sines[threadIdx.x] = sine * p.magnitude;
  }
  __syncthreads();
  wait_for_inputs();

  const int kv_heads = p.cache.kv_heads, element = threadIdx.x % threads_a_head * 8;
  const int all_heads = 2 * kv_heads + (p.frequencies ? p.heads : 0);  // values, keys, queries
  for (int index = threadIdx.x / threads_a_head; index < all_heads; index += blockDim.x / threads_a_head) {
    const bool is_value = index < kv_heads, is_query = index >= 2 * kv_heads;
    const int head = index - (is_query ? 2 * kv_heads : is_value ? 0 : kv_heads), column = 2 * half * head + element;
    bf16* turned = (is_query ? p.q[token] : p.k[token]) + column;
    const bf16* source = is_value ? p.v[token] + column : turned;
    uint4 first = load_as<uint4>(source), second = load_as<uint4>(source + half);
    if (p.frequencies && !is_value) {
      const Octet a = Octet::from(first), b = Octet::from(second);
      const Octet cosine = Octet::load(cosines + element), sine = Octet::load(sines + element);
      Octet new_a, new_b;
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        new_a[i] = a[i] * cosine[i] - b[i] * sine[i], new_b[i] = b[i] * cosine[i] + a[i] * sine[i];
      }
      store_as(turned, first = new_a.packed());
      store_as(turned + half, second = new_b.packed());
    }
    if (is_query || token >= p.stored_tokens) continue;
    const int64_t offset = place + p.cache.offset(0, head, 0) + element;
    stored_at<Kv>(is_value ? p.cache.values : p.cache.keys, offset) = Stored<Kv>::from(first);
    stored_at<Kv>(is_value ? p.cache.values : p.cache.keys, offset + half) = Stored<Kv>::from(second);
  }
}

struct UnrollArguments {
  Rows<const bf16> k, v;
  KvCache ring;
  const PrefillRow* rows;
  const int* first_pages;  // [row + 1]
  int row_count;
  bf16 *keys, *values;
};

// Lays each prefill row's visible past and new tokens out in order, as bfloat16 pages, and moves the ring
// on. One block for each page. The thread that reads a place of the ring is the one that overwrites it.
template <typename Kv>
__global__ void __launch_bounds__(256) unroll_kernel(UnrollArguments p) {
  begin_long_kernel();
  int index = 0;
  for (int step = 1 << (31 - __clz(p.row_count)); step > 0; step /= 2) {
    if (index + step < p.row_count && p.first_pages[index + step] <= blockIdx.x) index += step;
  }
  const PrefillRow row = p.rows[index];
  const int window = p.ring.window, oldest = max(0, row.position - window + 1), end = row.position + row.length;
  const int octets = p.ring.kv_heads * p.ring.head_size / 8,
            first = oldest + (blockIdx.x - p.first_pages[index]) * kPageTokens;

  for (int item = threadIdx.x; item < 2 * kPageTokens * octets; item += blockDim.x) {
    const int column = item % octets * 8, token = item / octets % kPageTokens, position = first + token;
    const bool is_value = item >= kPageTokens * octets;
    const int head = column / p.ring.head_size, element = column % p.ring.head_size;
    const auto fresh = [&](int at) {
      return Stored<Kv>::from(load_as<uint4>((is_value ? p.v : p.k)[row.first_token + at - row.position] + column));
    };
    uint4 unrolled{};
    if (position < end) {
      Stored<Kv>& place = stored_at<Kv>(is_value ? p.ring.values : p.ring.keys,
                                        p.ring.offset_of_position(row.slot, head, position) + element);
      unrolled = (position < row.position ? place : fresh(position)).activations();
      const int newest = position + (end - 1 - position) / window * window;
      if (position < oldest + window && newest >= row.position) place = fresh(newest);
    }
    store_as((is_value ? p.values : p.keys) + p.ring.offset(blockIdx.x, head, token) + element, unrolled);
  }
}

struct SinkArguments {
  Rows<const bf16> attended;
  Rows<bf16> out;
  const float *log2_totals, *sinks;
  int heads, head_size;
};

// A sink only enlarges the softmax's denominator, so it can be applied to a finished result.
__global__ void __launch_bounds__(256) sink_kernel(SinkArguments p) {
  begin_short_kernel();
  const int token = blockIdx.x;
  for (int column = 8 * threadIdx.x; column < p.heads * p.head_size; column += 8 * blockDim.x) {
    const int head = column / p.head_size;
    const float share = 1 / (1 + exp2f(p.sinks[head] * kLog2e - p.log2_totals[int64_t{token} * p.heads + head]));
    Octet values = Octet::load(p.attended[token] + column);
#pragma unroll
    for (int i = 0; i < 8; ++i) values[i] *= share;
    values.store(p.out[token] + column);
  }
}

}  // namespace

// Rotates q and k in place, and stores the first `stored_tokens` keys and values.
void append(Tensor q, Tensor k, Tensor v, Tensor keys, Tensor values, int window, Tensor page_table, Tensor slots,
            Tensor positions, int stored_tokens, MaybeTensor frequencies, double magnitude) {
  const KvCache cache = describe_cache(keys, values, window, page_table);
  const int tokens = q.size(0), heads = q.size(1) / cache.head_size, kv_width = cache.kv_heads * cache.head_size;
  const AppendArguments arguments{matrix<bf16>(q, "q", tokens, heads * cache.head_size),
                                  matrix<bf16>(k, "k", tokens, kv_width),
                                  matrix<const bf16>(v, "v", tokens, kv_width),
                                  cache,
                                  flat<const int>(slots, "slots", tokens),
                                  flat<const int>(positions, "positions", tokens),
                                  heads,
                                  stored_tokens,
                                  flat<const float>(frequencies, "frequencies", cache.head_size / 2),
                                  float(magnitude)};
  const int work = (2 * kv_width + (arguments.frequencies ? q.size(1) : 0)) / 16;
  with_kv_type(keys, [&](auto type) {
    launch(append_kernel<decltype(type)>, tokens, std::clamp(32 * ceil_div(work, 32), 64, 512), 0, arguments);
  });
}

void unroll_rings(Tensor k, Tensor v, Tensor keys, Tensor values, int window, Tensor page_table, Tensor prefill,
                  Tensor first_pages, Tensor unrolled_keys, Tensor unrolled_values) {
  MORAY_REQUIRE(window > 0) << "only a window layer has rings";
  const KvCache ring = describe_cache(keys, values, window, page_table);
  const int kv_width = ring.kv_heads * ring.head_size, rows = prefill.size(0);
  const int64_t pages = unrolled_keys.size(0);
  const UnrollArguments arguments{matrix<const bf16>(k, "k", k.size(0), kv_width),
                                  matrix<const bf16>(v, "v", k.size(0), kv_width),
                                  ring,
                                  prefill_rows(prefill),
                                  flat<const int>(first_pages, "first_pages", rows + 1),
                                  rows,
                                  flat<bf16>(unrolled_keys, "unrolled_keys", pages * kPageTokens * kv_width, 16),
                                  flat<bf16>(unrolled_values, "unrolled_values", pages * kPageTokens * kv_width, 16)};
  with_kv_type(keys, [&](auto type) { launch(unroll_kernel<decltype(type)>, pages, 256, 0, arguments); });
}

void apply_sinks(Tensor attended, Tensor log2_totals, Tensor sinks, Tensor out) {
  const int tokens = out.size(0), width = out.size(1), heads = sinks.numel();
  const SinkArguments arguments{matrix<const bf16>(attended, "attended", tokens, width),
                                matrix<bf16>(out, "out", tokens, width),
                                flat<const float>(log2_totals, "log2_totals", int64_t{tokens} * heads),
                                flat<const float>(sinks, "sinks", heads),
                                heads,
                                width / heads};
  launch(sink_kernel, tokens, 256, 0, arguments);
}

}  // namespace moray

MORAY_EXPORT(append);
MORAY_EXPORT(unroll_rings);
MORAY_EXPORT(apply_sinks);
