// Where each sequence stands. The host plans a step before it knows what the last one drew, so the device looks it up.
#include "common/numbers.cuh"

namespace moray {
namespace {

constexpr int kThreads = 128;

struct Arguments {
  int *token_ids, *positions, *lengths;
  const int *slots, *last_tokens;
  const PrefillRow* prefill;
  int decode_rows, width, prefill_rows;
};

// A thread for each row. It admits no kernel early, since those that follow read `positions` before they wait.
__global__ void __launch_bounds__(kThreads) begin_step_kernel(Arguments p) {
  const int row = blockIdx.x * kThreads + threadIdx.x;
  wait_for_inputs();
  if (row < p.decode_rows) {
    const int slot = p.slots[row], position = p.lengths[slot];
    p.positions[row] = position;
    if (slot == 0) return;
    p.lengths[slot] = position + 1;
    int& first_token = p.token_ids[row * p.width];
    if (first_token < 0) first_token = max(p.last_tokens[slot], 0);
  } else if (row < p.decode_rows + p.prefill_rows) {
    const PrefillRow own = p.prefill[row - p.decode_rows];
    if (own.slot != 0) p.lengths[own.slot] = own.position + own.length;
  }
}

struct PutArguments {
  Rows<int> table;
  const int *slots, *columns, *values;
  int count, each;  // values, and values for a slot
};

__global__ void __launch_bounds__(kThreads) put_kernel(PutArguments p) {
  const int index = blockIdx.x * kThreads + threadIdx.x, entry = index / p.each;
  wait_for_inputs();
  if (index < p.count) p.table[p.slots[entry]][p.columns ? p.columns[entry] : index % p.each] = p.values[index];
}

struct TakeArguments {
  Rows<const int> table;
  const int* rows;
  int* out;
  int count, width;  // words, and words in a row
};

__global__ void __launch_bounds__(kThreads) take_kernel(TakeArguments p) {
  const int index = blockIdx.x * kThreads + threadIdx.x;
  begin_long_kernel();
  if (index < p.count) p.out[index] = p.table[p.rows[index / p.width]][index % p.width];
}

}  // namespace

void take(Tensor table, Tensor rows, Tensor out) {
  const int width = table.ndim() > 1 ? table.size(1) : 1, count = rows.numel() * width;
  launch(take_kernel, ceil_div(count, kThreads), kThreads, 0,
         TakeArguments{{flat<const int>(table, "table", 0), width},
                       flat<const int>(rows, "rows", 0),
                       flat<int>(out, "out", count),
                       count,
                       width});
}

void put(Tensor table, Tensor slots, Tensor values, MaybeTensor columns) {
  const int width = table.ndim() > 1 ? table.size(1) : 1, each = columns.has_value() ? 1 : width;
  const int entries = slots.numel(), count = entries * each;
  launch(put_kernel, ceil_div(count, kThreads), kThreads, 0,
         PutArguments{{flat<int>(table, "table", 0), width},
                      flat<const int>(slots, "slots", entries),
                      flat<const int>(columns, "columns", entries),
                      flat<const int>(values, "values", count),
                      count,
                      each});
}

void begin_step(Tensor token_ids, Tensor slots, Tensor positions, MaybeTensor prefill, int width, Tensor last_tokens,
                Tensor lengths) {
  const int rows = slots.numel();
  const Arguments p{flat<int>(token_ids, "token_ids", rows * width),
                    flat<int>(positions, "positions", rows),
                    flat<int>(lengths, "lengths", 1),
                    flat<const int>(slots, "slots", rows),
                    flat<const int>(last_tokens, "last_tokens", lengths.numel()),
                    prefill.has_value() ? prefill_rows(prefill.value()) : nullptr,
                    rows,
                    width,
                    prefill.has_value() ? int(prefill.value().size(0)) : 0};
  launch(begin_step_kernel, ceil_div(rows + p.prefill_rows, kThreads), kThreads, 0, p);
}

}  // namespace moray

MORAY_EXPORT(take);
MORAY_EXPORT(put);
MORAY_EXPORT(begin_step);
