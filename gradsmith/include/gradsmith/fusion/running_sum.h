// Reduces the gradient of a broadcast input across rows.
#pragma once

#include <gradsmith/fusion/plan.h>
#include <gradsmith/fusion/transfer.h>

namespace gradsmith::fusion {

// The kernel adds each row to a buffer of `T`. This class flushes that buffer to totals in double
// when the destination changes, and every `kRowsPerFlush` rows to bound the rounding error.
template <typename T>
class RunningSum {
 public:
  static constexpr int64_t kRowsPerFlush = 32;

  // `totals` has one element per element of the output. A `column_stride` of 0 also sums each row.
  RunningSum(double* totals, int64_t column_stride) : totals_(totals), column_stride_(column_stride) {}

  // Prepares `buffer` for a row of `width` elements whose destination is `totals + offset`.
  void begin_row(T* buffer, int64_t offset, int64_t width) {
    if (offset != offset_ || width != width_ || row_count_ == kRowsPerFlush) flush(buffer);
    offset_ = offset, width_ = width, ++row_count_;
  }

  // Adds `buffer` to the totals, and zeroes it.
  void flush(T* buffer) {
    if (std::exchange(row_count_, 0) == 0) return;
    add_row(buffer, width_, column_stride_, totals_ + offset_);
    std::fill_n(buffer, get_padded_width(width_), 0);
  }

 private:
  double* totals_;
  int64_t column_stride_;
  int64_t offset_ = -1, width_ = 0, row_count_ = 0;  // These describe the rows in the buffer.
};

}  // namespace gradsmith::fusion
