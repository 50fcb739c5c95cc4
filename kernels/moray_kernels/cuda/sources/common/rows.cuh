// How a block finds its part of a step's prefill rows, when the grid knows only the step's capacity.
#pragma once

#include "numbers.cuh"

namespace moray {

// The last of `count` rows that starts at or before `place`; or row 0.
template <typename Start>
MORAY_INLINE int find_row(int count, int place, Start start) {
  int index = 0;
  for (int step = 1 << (31 - __clz(count)); step > 0; step /= 2) {
    if (index + step < count && start(index + step) <= place) index += step;
  }
  return index;
}

// Each row, cut from its start into pieces of 2^`shift` tokens. They are numbered in order, with a few gaps.
struct Pieces {
  const PrefillRow* rows;
  int row_count, shift;

  struct Piece {
    PrefillRow row;
    int first;  // token, within the row
    MORAY_INLINE bool exists() const { return first >= 0 && first < row.length; }
  };

  static Pieces of(const Tensor& table, int shift) { return {prefill_rows(table), int(table.size(0)), shift}; }
  int count(int tokens) const { return (tokens >> shift) + row_count; }

  MORAY_INLINE int first_of(int row) const { return (rows[row].first_token >> shift) + row; }
  MORAY_INLINE Piece operator[](int number) const {
    const int row = find_row(row_count, number, [&](int each) { return first_of(each); });
    return {rows[row], (number - first_of(row)) * (1 << shift)};
  }
};

}  // namespace moray
