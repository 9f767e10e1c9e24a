// Runs a row function on a block of narrow rows at once, with one row in each vector lane.
//
// A narrow row would leave most lanes empty, and pay for its own horizontal reductions. In a transposed
// block, column `c` of all rows is vector `c`, and a value per row is one vector.
#pragma once

#include <gradsmith/fusion/plan.h>
#include <gradsmith/fusion/transfer.h>

#include <span>

namespace gradsmith::fusion {

template <typename T>
class TransposedWorker {
 public:
  static constexpr int64_t kRowCount = Lanes<T>::Vector::size();

  // Requires evenly spaced rows. An output is either not summed, or summed over all rows.
  static bool supports(const Plan& plan) {
    const auto is_supported = [](const Operand& output) {
      return !output.is_broadcast || (output.row_strides[0] == 0 && !output.is_per_row());
    };
    return plan.layout == Layout::kRows && plan.width <= kMaxWidth && plan.leading_sizes.size() == 1 &&
           plan.leading_sizes[0] >= kRowCount && std::ranges::all_of(plan.outputs, is_supported);
  }

  // `totals` has the sums of each output that is summed across rows.
  TransposedWorker(const Plan& plan, RowFunction<T> row_function, const double* scalars,
                   std::span<std::vector<double>> totals)
      : plan_(plan), row_function_(row_function), scalars_(scalars), memory_(plan.inputs.size() + plan.outputs.size()) {
    for (size_t index = 0; index < memory_.size(); ++index) {
      const bool is_output = index >= plan.inputs.size();
      const Operand& operand = is_output ? plan.outputs[index - plan.inputs.size()] : plan.inputs[index];
      if (!operand.tensor.defined()) continue;
      memory_[index].width = operand.width * kRowCount;
      Cursor& cursor = (is_output ? outputs_ : inputs_).emplace_back(operand, memory_[index]);
      if (!is_output || !operand.is_broadcast) continue;
      memory_[index].format = Format::kRunningSum;
      totals[index - plan.inputs.size()].resize(operand.tensor.numel());
      cursor.totals = totals[index - plan.inputs.size()].data();
    }
    RowState<T> dry_run = make_row_state();
    row_function(dry_run);
    const int64_t buffer_size = get_padded_width(plan.width * kRowCount);
    storage_.resize((memory_.size() + 1) * buffer_size + dry_run.scratch_size + kMaxLaneCount);
    rows_ = align_to_cache_line(storage_.data());
    scratch_ = rows_ + buffer_size;
    for (RowMemory& memory : memory_) memory.data = std::exchange(scratch_, scratch_ + buffer_size);
  }

  // Runs `block_count` blocks of `kRowCount` rows.
  void run_blocks(int64_t first_row, int64_t block_count) {
    for (int64_t block = 0, row = first_row; block < block_count; ++block, row += kRowCount) {
      for (const Cursor& input : inputs_) {
        if (block == 0 || input.row_stride != 0) load(input, row);
      }
      RowState<T> state = make_row_state();
      state.scratch = scratch_;
      row_function_(state);
      const bool should_flush = block + 1 == block_count || (block + 1) % kBlocksPerFlush == 0;
      for (const Cursor& output : outputs_) {
        if (!output.totals) store(output, row);
        if (output.totals && should_flush) flush(output);
      }
    }
  }

 private:
  static constexpr int64_t kMaxWidth = 8 * kRowCount;  // For wider rows, transposing costs more than it saves.
  static constexpr int64_t kBlocksPerFlush = 32;

  // The properties of an operand that each block reads.
  struct Cursor {
    Cursor(const Operand& operand, const RowMemory& memory)
        : memory(&memory), data(static_cast<char*>(const_cast<void*>(operand.tensor.const_data_ptr()))),
          width(operand.width), row_stride(operand.row_strides[0]), column_stride(operand.column_stride),
          element_size(operand.tensor.element_size()), read(get_row_reader<T>(operand.tensor.scalar_type())),
          write(get_row_writer<T>(operand.tensor.scalar_type())),
          is_direct(column_stride == 1 && operand.tensor.scalar_type() == c10::CppTypeToScalarType<T>()) {}

    char* get_address(int64_t row) const { return data + row * row_stride * element_size; }
    T* get_buffer() const { return static_cast<T*>(memory->data); }

    const RowMemory* memory;
    char* data;
    int64_t width, row_stride, column_stride, element_size;
    RowReader<T> read;
    RowWriter<T> write;
    bool is_direct;            // Whether it can be transposed without a conversion.
    double* totals = nullptr;  // Null unless it is an output that is summed across rows.
  };

  RowState<T> make_row_state() const {
    RowState<T> state{memory_.data(), scalars_, memory_.data() + plan_.inputs.size(), plan_.width * kRowCount};
    state.is_transposed = true;
    return state;
  }

  // Copies a matrix with `row_count` rows of `width` elements to its contiguous transpose.
  [[gnu::noinline]] static void transpose(const T* source, int64_t source_stride, T* destination, int64_t row_count,
                                          int64_t width) {
    if (row_count < kRowCount || width < kRowCount)
      return at::vec::transpose_mxn<T>(source, source_stride, destination, row_count, row_count, width);
    // Only whole tiles are vectorized, so the last tile overlaps the previous one.
    for (int64_t start = 0; start < std::max(row_count, width); start += kRowCount) {
      const int64_t row = std::min(start, row_count - kRowCount), column = std::min(start, width - kRowCount);
      at::vec::transpose_mxn<T, kRowCount, kRowCount>(source + row * source_stride + column, source_stride,
                                                      destination + column * row_count + row, row_count);
    }
  }

  void load(const Cursor& input, int64_t row) {
    const int64_t width = input.width;
    const char* const address = input.get_address(row);
    if (width == 1) return check_precondition(input.read(address, input.row_stride, kRowCount, input.get_buffer()));
    if (input.is_direct)
      return transpose(reinterpret_cast<const T*>(address), input.row_stride, input.get_buffer(), kRowCount, width);
    if (input.column_stride == 1 && input.row_stride == width) {
      check_precondition(input.read(address, 1, kRowCount * width, rows_));
    } else {
      for (int64_t i = 0; i < kRowCount; ++i)
        check_precondition(input.read(input.get_address(row + i), input.column_stride, width, rows_ + i * width));
    }
    transpose(rows_, width, input.get_buffer(), kRowCount, width);
  }

  // Outputs are contiguous.
  void store(const Cursor& output, int64_t row) {
    char* const address = output.get_address(row);
    if (output.width == 1) return output.write(output.get_buffer(), kRowCount, address);
    T* const destination = output.is_direct ? reinterpret_cast<T*>(address) : rows_;
    transpose(output.get_buffer(), kRowCount, destination, output.width, kRowCount);
    if (!output.is_direct) output.write(rows_, kRowCount * output.width, address);
  }

  static void flush(const Cursor& output) {
    for (int64_t column = 0; column < output.width; ++column)
      add_row(output.get_buffer() + column * kRowCount, kRowCount, 0, output.totals + column * output.column_stride);
    std::fill_n(output.get_buffer(), get_padded_width(output.width * kRowCount), 0);
  }

  const Plan& plan_;
  RowFunction<T> row_function_;
  const double* scalars_;
  c10::SmallVector<RowMemory, 12> memory_;  // The inputs, followed by the outputs.
  c10::SmallVector<Cursor, 6> inputs_, outputs_;
  c10::SmallVector<T, 4096> storage_;
  T *rows_, *scratch_;  // `rows_` holds one operand of a block before or after its transposition.
};

}  // namespace gradsmith::fusion
