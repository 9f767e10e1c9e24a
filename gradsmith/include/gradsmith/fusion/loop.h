// Launches a loop kernel. Only the sources of ops with loops include this, so other ops do not compile it.
#pragma once

#include <ATen/Parallel.h>
#include <ATen/ops/from_blob.h>
#include <gradsmith/fusion/loop_stepper.h>

namespace gradsmith::fusion {
namespace looping {

inline constexpr int64_t kMinElementsPerThread = 16384;
// A longer history of one task is recomputed from checkpoints.
inline constexpr int64_t kMaxHistoryBytes = 2 << 20;

// Elementwise rows are split into tiles, so that the buffers fit in the cache and every thread has a task.
inline int64_t get_tile_width(const LoopPlan& plan) {
  if (plan.layout != Layout::kElementwise) return plan.width;
  const auto is_strided = [](const StepOperand& input) { return input.column_stride > 1; };
  const int64_t max_width = std::ranges::any_of(plan.inputs[0], is_strided) ? 128 : 1024;
  const int64_t min_tile_count = divide_up(at::get_num_threads(), c10::multiply_integers(plan.leading_sizes));
  const int64_t balanced_width = divide_up(plan.width, min_tile_count * kMaxLaneCount) * kMaxLaneCount;
  return std::min({plan.width, max_width, balanced_width});
}

// Recomputes the states of the second loop, one segment of steps at a time, for the first loop to read.
template <typename T>
class Replay {
 public:
  Replay(const LoopPlan& plan, int64_t tile_width)
      : count_(plan.count), states_(describe_states(plan.inputs[1])), stepper_(plan, 1, states_, tile_width) {
    int64_t step_bytes = 0;
    for (size_t index = 0; index < states_.size(); ++index) step_bytes += stepper_.get_output(index).pitch * sizeof(T);
    segment_length_ = std::min(count_, std::max<int64_t>(kMaxHistoryBytes / step_bytes, std::ceil(std::sqrt(count_))));
    segment_count_ = divide_up(count_, segment_length_);
    for (size_t index = 0; index < states_.size(); ++index) {
      history_.emplace_back(segment_length_ * stepper_.get_output(index).pitch);
      checkpoints_.emplace_back(segment_count_ * stepper_.get_output(index).pitch);
    }
  }

  void run_task(const Task& task, Stepper<T>& reader) {
    stepper_.begin_task(task);
    for (int64_t segment = 0; segment < segment_count_; ++segment) {
      if (segment > 0) stepper_.run_steps((segment - 1) * segment_length_, segment_length_);
      for (size_t index = 0; index < states_.size(); ++index)
        std::ranges::copy(stepper_.get_state(index), get_checkpoint(index, segment).begin());
    }
    for (int64_t segment = segment_count_; segment-- > 0;) {
      const int64_t position = segment * segment_length_, step_count = std::min(segment_length_, count_ - position);
      for (size_t index = 0; index < states_.size(); ++index)
        std::ranges::copy(get_checkpoint(index, segment), history_[index].begin());
      stepper_.record_history(history_);
      stepper_.run_steps(position, step_count - 1);
      reader.read_history(history_, step_count);
      reader.run_steps(count_ - position - step_count, step_count);
    }
    stepper_.stop_recording();
  }

 private:
  // The outputs of a replay are its states, and each of them is also an input.
  static std::vector<StepOperand> describe_states(const std::vector<StepOperand>& inputs) {
    std::vector<StepOperand> states(std::ranges::count(inputs, Role::kState, &StepOperand::role));
    for (const StepOperand& input : inputs) {
      if (input.role == Role::kState) states[input.state_index] = {{Tensor(), input.flags}, Role::kState};
    }
    return states;
  }

  std::span<T> get_checkpoint(size_t index, int64_t segment) {
    const int64_t pitch = stepper_.get_output(index).pitch;
    return checkpoints_[index].subspan(segment * pitch, pitch);
  }

  int64_t count_, segment_length_, segment_count_;
  std::vector<StepOperand> states_;
  Stepper<T> stepper_;
  std::vector<Buffer<T>> history_, checkpoints_;  // For each state, one row for each step or segment.
};

inline Totals allocate_totals(const LoopPlan& plan, const StepOperand& output, int64_t first_row, int64_t last_row) {
  int64_t min_offset = std::numeric_limits<int64_t>::max(), max_offset = 0;
  for (int64_t row = first_row; row <= last_row; ++row) {
    const int64_t offset = compute_row_offset(plan.leading_sizes, output.total_row_strides, row);
    min_offset = std::min(min_offset, offset), max_offset = std::max(max_offset, offset);
  }
  const int64_t row_size = c10::multiply_integers(at::IntArrayRef(output.total_sizes).slice(plan.leading_sizes.size()));
  return {min_offset, std::vector<double>(max_offset - min_offset + row_size)};
}

template <typename T>
void run_tasks(const LoopPlan& plan, int64_t tile_width, int64_t first_task, int64_t end_task, std::vector<Totals>& totals) {
  const int64_t tiles_per_row = divide_up(plan.width, tile_width);
  Stepper<T> stepper(plan, 0, plan.outputs, tile_width);
  for (size_t index = 0; index < plan.outputs.size(); ++index) {
    if (!plan.outputs[index].is_summed) continue;
    totals[index] = allocate_totals(plan, plan.outputs[index], first_task / tiles_per_row, (end_task - 1) / tiles_per_row);
    stepper.get_output(index).totals = &totals[index];
  }
  std::optional<Replay<T>> replay;
  if (plan.loops.size() > 1) replay.emplace(plan, tile_width);
  for (int64_t index = first_task; index < end_task; ++index) {
    const int64_t column = index % tiles_per_row * tile_width;
    const Task task{index / tiles_per_row, column, std::min(tile_width, plan.width - column)};
    stepper.begin_task(task);
    replay ? replay->run_task(task, stepper) : stepper.run_steps(0, plan.count);
    stepper.write_final_states();
  }
}

inline void write_totals(const StepOperand& output, std::vector<double>& totals) {
  Sizes strides = output.row_strides;
  strides.append({output.step_stride, output.column_stride});
  output.tensor.as_strided(output.total_sizes, strides).copy_(at::from_blob(totals.data(), output.total_sizes, at::kDouble));
}

// The partition into chunks and the order of summation depend only on the shapes and the thread
// count, so results are deterministic.
inline void execute_plan(const LoopPlan& plan) {
  const int64_t tile_width = get_tile_width(plan), row_count = c10::multiply_integers(plan.leading_sizes),
                task_count = row_count * divide_up(plan.width, tile_width);
  const int64_t chunk_count = std::clamp<int64_t>(row_count * plan.width * plan.count / kMinElementsPerThread, 1,
                                                  std::min<int64_t>(task_count, at::get_num_threads()));
  const auto run_chunk = plan.dtype == at::kFloat ? run_tasks<float> : run_tasks<double>;
  std::vector totals(chunk_count, std::vector<Totals>(plan.outputs.size()));
  at::parallel_for(0, chunk_count, 1, [&](int64_t chunk, int64_t end_chunk) {
    for (; chunk < end_chunk; ++chunk)
      run_chunk(plan, tile_width, task_count * chunk / chunk_count, task_count * (chunk + 1) / chunk_count, totals[chunk]);
  });
  for (size_t index = 0; index < plan.outputs.size(); ++index) {
    if (!plan.outputs[index].is_summed) continue;
    std::vector<double>& sum = totals[0][index].values;  // The first chunk has row 0, so its offset is 0.
    sum.resize(c10::multiply_integers(plan.outputs[index].total_sizes));
    for (int64_t chunk = 1; chunk < chunk_count; ++chunk) {
      const Totals& part = totals[chunk][index];
      add_row(part.values.data(), std::ssize(part.values), 1, sum.data() + part.offset);
    }
    write_totals(plan.outputs[index], sum);
  }
}

}  // namespace looping

// Runs `count` steps of `loops[0]`, and returns one tensor per output, in the compute dtype. The states come
// first in `outputs`. `loops[1]`, if present, runs in the opposite direction and computes the history.
// Throws `KernelPreconditionError` if the kernel does not support the arguments.
inline Tensors launch_loop(const Int& count, c10::ArrayRef<Loop> loops, c10::ArrayRef<LoopOutput> outputs,
                    const Preconditions& preconditions = {}) {
  looping::LoopPlan plan(count.expect_int(), loops, outputs, preconditions);
  execute_plan(plan);
  const bool has_absent_state = std::ranges::any_of(
      loops[0].inputs, [](const LoopInput& input) { return input.role == Role::kState && !input.tensor.defined(); });
  for (const Tensor& result : plan.results)
    check_precondition(!(loops[0].declines_on_nan && has_absent_state && result.defined() && std::isnan(result.sum().item<double>())));
  ++kernel_counters.launches;
  return std::move(plan.results);
}

}  // namespace gradsmith::fusion
