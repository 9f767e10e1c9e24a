// Decides which operands a thread prefetches, and at what distance.
#pragma once

#include <gradsmith/fusion/plan.h>

namespace gradsmith::fusion {

class PrefetchSchedule {
 public:
  // Identifies the stream of one operand.
  struct Handle {
    int64_t distance = 0;  // In bytes. 0 if the operand is not prefetched.
    size_t stream_index = 0;
  };

  // `loop_count` is the number of loops that the kernel runs over each row.
  explicit PrefetchSchedule(int64_t loop_count = 0) : loop_count_(loop_count) {}

  // Adds a stream for `operand` if the hardware prefetcher is not sufficient for it.
  Handle add_operand(const Plan& plan, const Operand& operand, bool is_input) {
    const int64_t element_size = operand.tensor.element_size(), bytes = operand.tensor.numel() * element_size;
    // The hardware prefetcher covers one or two loops, unless they read from main memory.
    const bool is_profitable = loop_count_ > 2 ? bytes > kCoreCacheBytes : bytes > kSharedCacheBytes && is_input;
    if (loop_count_ == 0 || !is_profitable || operand.column_stride != 1 || operand.is_per_row()) return {};
    const int64_t distance = compute_distance(plan, operand, element_size);
    if (distance == 0) return {};
    streams_.push_back({0, element_size});
    streams_per_loop_ = (std::ssize(streams_) + loop_count_ - 1) / loop_count_;
    return {distance, streams_.size() - 1};
  }

  // `row_data` is the address at which the operand's current row or tile starts.
  void update_address(Handle handle, const void* row_data) {
    if (handle.distance)
      streams_[handle.stream_index].address = reinterpret_cast<uintptr_t>(row_data) + handle.distance;
  }

  // Distributes the streams evenly over the loops of one row.
  template <typename T>
  void assign_streams(RowState<T>& state) const {
    state.prefetch_streams = streams_.data();
    state.unassigned_stream_count = std::ssize(streams_);
    state.streams_per_loop = streams_per_loop_;
  }

 private:
  static constexpr int64_t kCoreCacheBytes = 1 << 19;    // A smaller tensor may be in one core's cache.
  static constexpr int64_t kSharedCacheBytes = 1 << 23;  // A smaller tensor may be in the shared cache.
  static constexpr int64_t kMinDistance = 2048;
  static constexpr int64_t kMaxRowBytes = 1 << 18;  // Prefetching a longer row would evict the current one.

  // Returns `kMinDistance` for a sequential access pattern, and otherwise a whole number of rows.
  static int64_t compute_distance(const Plan& plan, const Operand& operand, int64_t element_size) {
    const int64_t row_bytes = operand.width * element_size;
    if (plan.leading_sizes.empty() || row_bytes > kMaxRowBytes) return kMinDistance;
    const int64_t stride_bytes = operand.row_strides.back() * element_size;
    if (plan.layout == Layout::kElementwise && stride_bytes == row_bytes) return kMinDistance;
    return (kMinDistance + row_bytes - 1) / row_bytes * stride_bytes;
  }

  int64_t loop_count_, streams_per_loop_ = 0;
  c10::SmallVector<PrefetchStream, 12> streams_;
};

}  // namespace gradsmith::fusion
