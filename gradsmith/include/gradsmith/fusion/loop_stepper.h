// Runs the steps of a loop kernel for one row or tile of a row, with the states in the cache.
#pragma once

#include <gradsmith/fusion/loop_plan.h>
#include <gradsmith/fusion/transfer.h>

#include <span>

namespace gradsmith::fusion::looping {

// Strided operands are gathered and scattered, and sums move to a double, once in this many steps.
inline constexpr int64_t kStepsPerBlock = 32;

inline int64_t divide_up(int64_t dividend, int64_t divisor) { return (dividend + divisor - 1) / divisor; }

inline int64_t compute_row_offset(const Sizes& sizes, const Sizes& strides, int64_t row) {
  int64_t offset = 0;
  for (size_t dim = sizes.size(); dim-- > 0; row /= sizes[dim]) offset += row % sizes[dim] * strides[dim];
  return offset;
}

// A matrix of steps by columns.
template <typename T>
struct Block {
  T* data;
  int64_t step_stride, column_stride;
};

template <typename T>
void copy_block(Block<const T> source, Block<T> destination, int64_t step_count, int64_t width) {
  if (source.column_stride == 1 && destination.column_stride == 1 && width > 1) {
    for (int64_t step = 0; step < step_count; ++step)
      std::copy_n(source.data + step * source.step_stride, width, destination.data + step * destination.step_stride);
    return;
  }
  for (int64_t column = 0; column < width; ++column) {
    const T* __restrict from = source.data + column * source.column_stride;
    T* __restrict to = destination.data + column * destination.column_stride;
#pragma GCC unroll 8
    for (int64_t step = 0; step < step_count; ++step) to[step * destination.step_stride] = from[step * source.step_stride];
  }
}

// Uninitialized memory that is aligned to a cache line.
template <typename T>
class Buffer : public std::span<T> {
 public:
  Buffer() = default;
  explicit Buffer(int64_t size) : storage_(allocate_output({size}, c10::CppTypeToScalarType<T>())) {
    std::span<T>::operator=({static_cast<T*>(storage_.mutable_data_ptr()), static_cast<size_t>(size)});
  }

 private:
  at::TensorBase storage_;
};

// A row, or a tile of a row.
struct Task {
  int64_t row, column, width;
};

// One thread's part of the totals of an output: the elements from `offset` that its rows add to.
struct Totals {
  int64_t offset = 0;
  std::vector<double> values;
};

// One thread's access to an operand: its position in the tensor, and a buffer with a row for each step of a block.
template <typename T>
class StepCursor {
 public:
  StepCursor(const StepOperand& operand, int64_t tile_width) : operand(operand) {
    constexpr int64_t kLaneCount = Lanes<T>::kCount;
    pitch = operand.is_per_row() ? 1 : divide_up(tile_width, kLaneCount) * kLaneCount;
    if (operand.role != Role::kSequence) allocate_buffer(1);
    if (!operand.tensor.defined()) return;
    const at::ScalarType dtype = operand.tensor.scalar_type();
    element_size_ = operand.tensor.element_size();
    read_row_ = get_row_reader<T>(dtype);
    has_compute_dtype_ = dtype == c10::CppTypeToScalarType<T>();
    format_ = dtype == at::kBFloat16 ? Format::kBFloat16 : dtype == at::kHalf ? Format::kHalf : Format::kComputeType;
  }

  void seek(const LoopPlan& plan, const Task& task) {
    width = operand.is_per_row() ? 1 : task.width;
    if (operand.tensor.defined()) seek_tensor(plan, task);
    if (!is_direct_ && buffer.empty()) allocate_buffer(kStepsPerBlock);
  }

  // Returns the memory of step `first_step` of a sequence, and the distance in bytes to the next step.
  std::pair<RowMemory, int64_t> get_block_memory(int64_t first_step) {
    if (is_direct_) return {{get_address(first_step), width, format_}, operand.step_stride * element_size_};
    return {{buffer.data(), width}, pitch * static_cast<int64_t>(sizeof(T))};
  }

  // Fills `destination` from the tensor, unless the step function reads the tensor directly.
  void read_block(int64_t first_step, int64_t step_count, T* destination) const {
    if (is_direct_) return;
    if (!operand.tensor.defined()) {
      std::fill_n(destination, pitch * step_count, 0);
    } else if (has_compute_dtype_ && operand.column_stride != 0) {
      copy_block<T>({reinterpret_cast<const T*>(get_address(first_step)), operand.step_stride, operand.column_stride},
                    {destination, pitch, 1}, step_count, width);
    } else {
      for (int64_t step = 0; step < step_count; ++step)
        check_precondition(read_row_(get_address(first_step + step), operand.column_stride, width, destination + step * pitch));
    }
  }

  // Writes or adds `source` to the output, unless the step function wrote the tensor directly.
  void write_block(int64_t first_step, int64_t step_count, const T* source) const {
    if (is_direct_ || !operand.tensor.defined()) return;
    if (!operand.is_summed) {
      return copy_block<T>({source, pitch, 1},
                           {reinterpret_cast<T*>(get_address(first_step)), operand.step_stride, operand.column_stride},
                           step_count, width);
    }
    const int64_t total_width = operand.total_sizes.back();
    double* const destination = totals->values.data() + total_index_ + first_step * total_width;
    if (width == pitch && width == total_width) return add_row(source, width * step_count, 1, destination);
    for (int64_t step = 0; step < step_count; ++step)
      add_row(source + step * pitch, width, operand.column_stride, destination + step * total_width);
  }

  const StepOperand& operand;
  Totals* totals = nullptr;
  int64_t pitch, width = 0;  // The distance between the rows of `buffer`, and the width of the current task.
  Buffer<T> buffer;

 private:
  // The buffer is zeroed, because step functions also compute the lanes past the end of a row.
  void allocate_buffer(int64_t step_count) {
    buffer = Buffer<T>(pitch * step_count);
    std::ranges::fill(buffer, 0);
  }

  void seek_tensor(const LoopPlan& plan, const Task& task) {
    const int64_t offset = compute_row_offset(plan.leading_sizes, operand.row_strides, task.row);
    address_ = static_cast<char*>(const_cast<void*>(operand.tensor.const_data_ptr())) +
               (offset + task.column * operand.column_stride) * element_size_;
    const bool has_whole_lanes = operand.column_stride == 1 && width % Lanes<T>::kCount == 0;
    is_direct_ = operand.role == Role::kSequence && !operand.is_summed &&
                 (operand.is_per_row() ? has_compute_dtype_
                                       : has_whole_lanes && (has_compute_dtype_ || format_ != Format::kComputeType));
    if (operand.is_summed) {
      total_index_ = compute_row_offset(plan.leading_sizes, operand.total_row_strides, task.row) +
                     (operand.column_stride == 0 ? 0 : task.column) - totals->offset;
    }
  }

  char* get_address(int64_t step) const { return address_ + step * operand.step_stride * element_size_; }

  char* address_ = nullptr;
  int64_t element_size_ = 0, total_index_ = 0;
  RowReader<T> read_row_ = nullptr;
  Format format_ = Format::kComputeType;
  bool has_compute_dtype_ = false, is_direct_ = false;
};

// Runs the steps of one loop on one thread.
template <typename T>
class Stepper {
 public:
  Stepper(const LoopPlan& plan, size_t loop_index, std::span<const StepOperand> outputs, int64_t tile_width)
      : plan_(plan), loop_(plan.loops[loop_index]), input_count_(plan.inputs[loop_index].size()),
        memory_(input_count_ + outputs.size()), byte_strides_(memory_.size()) {
    if constexpr (std::is_same_v<T, float>) {
      step_function_ = loop_.step.float_function;
    } else {
      step_function_ = loop_.step.double_function;
    }
    cursors_.reserve(memory_.size());
    for (const StepOperand& input : plan.inputs[loop_index]) cursors_.emplace_back(input, tile_width);
    for (const StepOperand& output : outputs) cursors_.emplace_back(output, tile_width);
    for (size_t index = 0; index < input_count_; ++index) {
      const StepOperand& input = cursors_[index].operand;
      if (input.role == Role::kState) state_slots_.emplace_back(index, input_count_ + input.state_index);
    }
    for (size_t index = 0; index < memory_.size(); ++index) memory_[index].width = tile_width;
    RowState<T> dry_run = make_row_state(tile_width);
    step_function_(dry_run);
    scratch_.resize(dry_run.scratch_size + 1);
  }

  StepCursor<T>& get_output(size_t index) { return cursors_[input_count_ + index]; }

  // Returns the current value of the state that output `index` computes.
  std::span<T> get_state(size_t index) {
    const auto slot = std::ranges::find(state_slots_, input_count_ + index, &Slots::second);
    // A state that no step reads has only the output.
    const size_t memory_index = slot == state_slots_.end() ? input_count_ + index : slot->first;
    return {static_cast<T*>(memory_[memory_index].data), static_cast<size_t>(get_output(index).pitch)};
  }

  // Loads the invariants and the initial states of `task`.
  void begin_task(const Task& task) {
    width_ = task.width;
    for (size_t index = 0; index < cursors_.size(); ++index) {
      StepCursor<T>& cursor = cursors_[index];
      const Role role = cursor.operand.role;
      cursor.seek(plan_, task);
      memory_[index] = {cursor.buffer.data(), is_disabled(index) ? 0 : cursor.width};
      byte_strides_[index] = 0;
      if (index >= input_count_) {
        if (role == Role::kInvariant) memory_[index].format = Format::kRunningSum;
      } else if (role == Role::kInvariant || role == Role::kState) {
        cursor.read_block(0, 1, cursor.buffer.data());
      }
    }
  }

  // Runs the steps from the `position`th in the loop's direction.
  void run_steps(int64_t position, int64_t step_count) {
    for (const int64_t end = position + step_count; position < end; position += kStepsPerBlock) {
      const int64_t block_length = std::min(kStepsPerBlock, end - position);
      run_block(loop_.is_reversed ? plan_.count - position - block_length : position, block_length);
    }
  }

  // Makes the following steps read each state from `history[state]`, and write it to the next row there.
  void record_history(const std::vector<Buffer<T>>& history) {
    is_recording_ = true;
    for (const auto& [input, output] : state_slots_) {
      const int64_t pitch = cursors_[output].pitch;
      T* const rows = history[output - input_count_].data();
      memory_[input].data = rows, memory_[output].data = rows + pitch;
      byte_strides_[input] = byte_strides_[output] = pitch * sizeof(T);
    }
  }

  void stop_recording() { is_recording_ = false; }

  // Makes the following steps read the first `step_count` rows of `history`, last row first.
  void read_history(const std::vector<Buffer<T>>& history, int64_t step_count) {
    for (size_t index = 0; index < input_count_; ++index) {
      const StepCursor<T>& cursor = cursors_[index];
      if (cursor.operand.role != Role::kHistory) continue;
      memory_[index].data = history[cursor.operand.state_index].data() + (step_count - 1) * cursor.pitch;
      byte_strides_[index] = -cursor.pitch * static_cast<int64_t>(sizeof(T));
    }
  }

  void write_final_states() {
    for (size_t index = 0; index < cursors_.size() - input_count_; ++index) {
      if (get_output(index).operand.role == Role::kState) get_output(index).write_block(0, 1, get_state(index).data());
    }
  }

 private:
  using Slots = std::pair<size_t, size_t>;

  bool is_disabled(size_t index) const {
    const StepOperand& operand = cursors_[index].operand;
    return index >= input_count_ && operand.role != Role::kState && !operand.tensor.defined();
  }

  RowState<T> make_row_state(int64_t width) const {
    return {memory_.data(), loop_.scalars.data(), memory_.data() + input_count_, width};
  }

  void run_block(int64_t first_step, int64_t step_count) {
    for (size_t index = 0; index < cursors_.size(); ++index) {
      StepCursor<T>& cursor = cursors_[index];
      if (cursor.operand.role != Role::kSequence || is_disabled(index)) continue;
      if (index < input_count_) cursor.read_block(first_step, step_count, cursor.buffer.data());
      std::tie(memory_[index], byte_strides_[index]) = cursor.get_block_memory(first_step);
      if (loop_.is_reversed) {
        advance(memory_[index], byte_strides_[index] * (step_count - 1));
        byte_strides_[index] = -byte_strides_[index];
      }
    }
    call_step_function(step_count);
    for (size_t index = input_count_; index < cursors_.size(); ++index) {
      StepCursor<T>& cursor = cursors_[index];
      if (cursor.operand.role == Role::kSequence) {
        cursor.write_block(first_step, step_count, cursor.buffer.data());
      } else if (cursor.operand.role == Role::kInvariant) {
        cursor.write_block(0, 1, cursor.buffer.data());
        std::ranges::fill(cursor.buffer, 0);
      }
    }
  }

  void call_step_function(int64_t step_count) {
    RowMemory* const memory = memory_.data();
    const std::span<const int64_t> byte_strides(byte_strides_);
    const std::span<const Slots> swapped_slots(state_slots_.data(), is_recording_ ? 0 : state_slots_.size());
    RowState<T> state = make_row_state(width_);
    state.scratch = scratch_.data();
    for (int64_t step = 0; step < step_count; ++step) {
      state.scratch_size = 0;
      step_function_(state);
      for (size_t index = 0; index < byte_strides.size(); ++index) advance(memory[index], byte_strides[index]);
      for (const auto& [input, output] : swapped_slots) std::swap(memory[input].data, memory[output].data);
    }
  }

  // After the last step, the address may be outside the tensor, so this avoids pointer arithmetic.
  static void advance(RowMemory& memory, int64_t bytes) {
    memory.data = reinterpret_cast<void*>(reinterpret_cast<intptr_t>(memory.data) + bytes);
  }

  const LoopPlan& plan_;
  const Loop& loop_;
  RowFunction<T> step_function_;
  size_t input_count_;
  // These three have the inputs, followed by the outputs.
  std::vector<StepCursor<T>> cursors_;
  std::vector<RowMemory> memory_;
  std::vector<int64_t> byte_strides_;
  std::vector<Slots> state_slots_;  // The indices of the input and the output of each state.
  std::vector<T> scratch_;
  int64_t width_ = 0;
  bool is_recording_ = false;
};

}  // namespace gradsmith::fusion::looping
