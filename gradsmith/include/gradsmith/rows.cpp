// Runs the row function of a fused kernel over the rows of its tensors, in parallel.
#include <ATen/Parallel.h>
#include <gradsmith/fusion/narrow_rows.h>
#include <gradsmith/fusion/prefetch.h>
#include <gradsmith/fusion/running_sum.h>

namespace gradsmith::fusion {
namespace {

constexpr int64_t kMinElementsPerThread = 16384;

// Elementwise rows are split into tiles, so that the buffers fit in the cache. With several rows the
// tiles are larger: if a row is one tile, the buffer of a broadcast input is reused for the next row.
int64_t get_tile_width(const Plan& plan) {
  if (plan.layout != Layout::kElementwise) return plan.width;
  return std::min<int64_t>(plan.width, plan.leading_sizes.empty() ? 2048 : 16384);
}

int64_t count_tiles_per_row(const Plan& plan) { return (plan.width + get_tile_width(plan) - 1) / get_tile_width(plan); }

// One thread's totals for each output. They are empty unless the output is summed across rows.
using OutputTotals = c10::SmallVector<std::vector<double>, 6>;

// Whether `output` is a sum of so few whole rows that it needs no totals in double.
template <typename T>
bool is_short_sum(const Plan& plan, const Operand& output) {
  return output.is_broadcast && c10::multiply_integers(plan.leading_sizes) <= RunningSum<T>::kRowsPerFlush &&
         !TransposedWorker<T>::supports(plan) && count_tiles_per_row(plan) == 1 && output.tensor.numel() == output.width &&
         std::ranges::count(output.row_strides, 0) == std::ssize(output.row_strides);
}

// One thread's position in an operand.
template <typename T>
struct Cursor {
  Cursor(const Operand& operand, RowMemory& memory, int64_t buffer_offset, bool is_output)
      : operand(&operand), memory(&memory), buffer_offset(buffer_offset), element_size(operand.tensor.element_size()),
        data(static_cast<char*>(const_cast<void*>(operand.tensor.const_data_ptr()))),
        end_offset(operand.tensor.storage().nbytes() / element_size - operand.tensor.storage_offset()),
        read(is_output ? nullptr : get_row_reader<T>(operand.tensor.scalar_type())),
        write(get_row_writer<T>(operand.tensor.scalar_type())) {
    const at::ScalarType dtype = operand.tensor.scalar_type();
    format = dtype == at::kBFloat16 ? Format::kBFloat16 : dtype == at::kHalf ? Format::kHalf : Format::kComputeType;
    const bool is_dtype_supported =
        dtype == c10::CppTypeToScalarType<T>() || (format != Format::kComputeType && !operand.is_per_row());
    allows_direct_access = is_dtype_supported && operand.column_stride == 1 && !(is_output && operand.is_broadcast);
  }

  char* get_address() const { return data + offset * element_size; }

  const Operand* operand;
  RowMemory* memory;
  int64_t buffer_offset, element_size;
  char* data;
  int64_t end_offset;  // Loops may access the elements below this offset.
  RowReader<T> read;
  RowWriter<T> write;
  Format format;
  bool allows_direct_access;  // Whether loops can access the tensor without a buffer.
  int64_t row_offset = 0, offset = -1;
  int64_t buffered_offset = -1, buffered_width = 0;  // The elements that an input's buffer holds.
  PrefetchSchedule::Handle prefetch_handle;
  std::optional<RunningSum<T>> running_sum;
};

// Runs a range of tasks on one thread. A task is a row, or a tile of a row.
template <typename T>
class Worker {
 public:
  Worker(const Plan& plan, RowFunction<T> row_function, const double* scalars, OutputTotals& totals)
      : plan_(plan), row_function_(row_function), scalars_(scalars), tile_width_(get_tile_width(plan)),
        row_memory_(plan.inputs.size() + plan.outputs.size()) {
    create_cursors(totals);
    RowState<T> dry_run = make_row_state(tile_width_);
    row_function(dry_run);
    schedule_prefetches(dry_run.loop_count);
    allocate_buffers(dry_run.scratch_size);
  }

  void run_tasks(int64_t first_task, int64_t end_task) {
    const int64_t tiles_per_row = count_tiles_per_row(plan_);
    seek_row(first_task / tiles_per_row);
    // A store past the last task would race with another thread.
    const int64_t last_row = (end_task - 1) / tiles_per_row, last_column = (end_task - 1) % tiles_per_row * tile_width_;
    for (Cursor<T>& output : outputs_) {
      const int64_t width = output.operand->width;
      output.end_offset = last_row * width + std::min(width, last_column + tile_width_);
    }
    for (int64_t task = first_task, tile = first_task % tiles_per_row; task < end_task; ++task) {
      run_task(tile * tile_width_);
      if (++tile == tiles_per_row) tile = 0, advance_row();
    }
    for (Cursor<T>& output : outputs_) {
      if (output.running_sum && !is_short_sum<T>(plan_, *output.operand)) output.running_sum->flush(get_buffer(output));
    }
  }

  // Returns this thread's part of an output for which `is_short_sum` holds.
  T* get_short_sum(size_t output_index) const {
    return static_cast<T*>(row_memory_[plan_.inputs.size() + output_index].data);
  }

 private:
  void create_cursors(OutputTotals& totals) {
    for (size_t index = 0; index < row_memory_.size(); ++index) {
      const bool is_output = index >= plan_.inputs.size();
      const Operand& operand = is_output ? plan_.outputs[index - plan_.inputs.size()] : plan_.inputs[index];
      if (!operand.tensor.defined()) continue;
      RowMemory& memory = row_memory_[index];
      memory.width = std::min(tile_width_, operand.width);
      // Each buffer moves the start of the scratch area, which follows all of them.
      Cursor<T>& cursor = (is_output ? outputs_ : inputs_).emplace_back(operand, memory, scratch_offset_, is_output);
      const bool is_always_direct =
          cursor.allows_direct_access && plan_.layout != Layout::kSlices && operand.width % kMaxLaneCount == 0;
      if (!is_always_direct) scratch_offset_ += get_padded_width(memory.width);
      if (is_output && operand.is_broadcast) {
        std::vector<double>& output_totals = totals[index - plan_.inputs.size()];
        if (!is_short_sum<T>(plan_, operand)) output_totals.resize(operand.tensor.numel());
        cursor.running_sum.emplace(output_totals.data(), operand.column_stride);
      }
      const bool is_row_invariant =
          !plan_.leading_sizes.empty() && operand.row_strides.back() == 0 && count_tiles_per_row(plan_) == 1;
      if (is_row_invariant && !is_output) memory.reuse = RowReuse::kFirstUse;
    }
  }

  void schedule_prefetches(int64_t loop_count) {
    prefetches_ = PrefetchSchedule(loop_count);
    for (Cursor<T>& input : inputs_) input.prefetch_handle = prefetches_.add_operand(plan_, *input.operand, true);
    for (Cursor<T>& output : outputs_) {
      if (!output.running_sum) output.prefetch_handle = prefetches_.add_operand(plan_, *output.operand, false);
    }
  }

  void allocate_buffers(int64_t scratch_size) {
    const int64_t size = std::max(scratch_offset_ + scratch_size, get_padded_width(tile_width_)) + kMaxLaneCount;
    if (size * sizeof(T) < RecyclingAllocator::kMinPooledBytes) {
      // It is zeroed, because loops also compute the lanes past the end of a row, and subnormals are slow.
      storage_.resize(size);
      buffers_ = align_to_cache_line(storage_.data());
    } else {
      pooled_storage_ = allocate_output({size}, c10::CppTypeToScalarType<T>());
      buffers_ = align_to_cache_line(static_cast<T*>(pooled_storage_.mutable_data_ptr()));
      for (const Cursor<T>& output : outputs_) {
        if (output.running_sum) std::fill_n(get_buffer(output), get_padded_width(output.memory->width), 0);
      }
    }
    // A loop may load an absent input that only a disabled output uses, so it needs a valid address.
    for (RowMemory& memory : row_memory_) memory.data = buffers_;
  }

  T* get_buffer(const Cursor<T>& cursor) const { return buffers_ + cursor.buffer_offset; }

  RowState<T> make_row_state(int64_t width) const {
    return {row_memory_.data(), scalars_, row_memory_.data() + plan_.inputs.size(), width};
  }

  // Moves `cursor` to `column` of the current row. Returns true if its memory now points into the
  // tensor, and false if it points to the cursor's buffer.
  bool seek_column(Cursor<T>& cursor, int64_t column) {
    const int64_t width = std::min(tile_width_, cursor.operand->width - column);
    cursor.offset = cursor.row_offset + column * cursor.operand->column_stride;
    char* const address = cursor.get_address();
    const int64_t accessed_width =
        plan_.layout == Layout::kSlices ? width + kMaxLaneCount : (width + kMaxLaneCount - 1) & -kMaxLaneCount;
    const bool is_direct = cursor.allows_direct_access && cursor.offset + accessed_width <= cursor.end_offset;
    cursor.memory->data = is_direct ? static_cast<void*>(address) : get_buffer(cursor);
    cursor.memory->width = width;
    cursor.memory->format = is_direct ? cursor.format : cursor.running_sum ? Format::kRunningSum : Format::kComputeType;
    prefetches_.update_address(cursor.prefetch_handle, address);
    return is_direct;
  }

  void load_input(Cursor<T>& input, int64_t column) {
    if (RowReuse& reuse = input.memory->reuse; reuse != RowReuse::kNone) {
      reuse = input.row_offset == input.offset ? RowReuse::kRepeated : RowReuse::kFirstUse;
    }
    if (seek_column(input, column)) return;
    if (input.offset == input.buffered_offset && input.memory->width <= input.buffered_width) return;
    input.buffered_offset = input.offset, input.buffered_width = input.memory->width;
    check_precondition(
        input.read(input.get_address(), input.operand->column_stride, input.buffered_width, get_buffer(input)));
  }

  void run_task(int64_t column) {
    for (Cursor<T>& input : inputs_) load_input(input, column);
    for (Cursor<T>& output : outputs_) {
      seek_column(output, column);
      if (output.running_sum) output.running_sum->begin_row(get_buffer(output), output.offset, output.memory->width);
    }
    RowState<T> state = make_row_state(std::min(tile_width_, plan_.width - column));
    state.scratch = buffers_ + scratch_offset_;
    prefetches_.assign_streams(state);
    row_function_(state);
    for (const Cursor<T>& output : outputs_) {
      if (output.running_sum || output.memory->data != get_buffer(output)) continue;
      output.write(get_buffer(output), output.memory->width, output.get_address());
    }
  }

  void move_cursors(size_t dim, int64_t row_delta) {
    row_index_[dim] += row_delta;
    for (Cursor<T>& input : inputs_) input.row_offset += row_delta * input.operand->row_strides[dim];
    for (Cursor<T>& output : outputs_) output.row_offset += row_delta * output.operand->row_strides[dim];
  }

  void seek_row(int64_t row) {
    const Sizes& sizes = plan_.leading_sizes;
    row_index_.assign(sizes.size(), 0);
    for (size_t dim = sizes.size(); dim-- > 0; row /= sizes[dim]) move_cursors(dim, row % sizes[dim]);
  }

  void advance_row() {
    for (size_t dim = row_index_.size(); dim-- > 0;) {
      if (row_index_[dim] + 1 < plan_.leading_sizes[dim]) return move_cursors(dim, 1);
      move_cursors(dim, -row_index_[dim]);
    }
  }

  const Plan& plan_;
  RowFunction<T> row_function_;
  const double* scalars_;
  int64_t tile_width_;
  c10::SmallVector<RowMemory, 12> row_memory_;  // The inputs, followed by the outputs.
  c10::SmallVector<Cursor<T>, 6> inputs_, outputs_;
  PrefetchSchedule prefetches_;
  Sizes row_index_;  // The index of the current row in each leading dimension.
  c10::SmallVector<T, 4096> storage_;
  at::TensorBase pooled_storage_;  // Replaces `storage_` for wide rows, to avoid page faults.
  T* buffers_;  // The first 64-byte aligned element of the storage.
  int64_t scratch_offset_ = 0;
};

// Adds the threads' parts of an output that is summed across rows, and stores the result.
template <typename S, typename GetPart>
void store_sum(const Tensor& output, int64_t chunk_count, const GetPart& get_part) {
  S* const sum = get_part(0);
  for (int64_t chunk = 1; chunk < chunk_count; ++chunk)
    std::transform(sum, sum + output.numel(), get_part(chunk), sum, std::plus<>());
  get_row_writer<S>(output.scalar_type())(sum, output.numel(), output.data_ptr());
}

// The partition into chunks and the order of summation depend only on the shapes and the thread
// count, so results are deterministic.
template <typename T>
void execute_plan(const Plan& plan, RowFunction<T> row_function, const double* scalars) {
  const int64_t row_count = c10::multiply_integers(plan.leading_sizes),
                task_count = row_count * count_tiles_per_row(plan);
  const int64_t chunk_count = std::clamp<int64_t>(row_count * plan.width / kMinElementsPerThread, 1,
                                                  std::min<int64_t>(task_count, at::get_num_threads()));
  c10::SmallVector<OutputTotals, 2> totals(chunk_count, OutputTotals(plan.outputs.size()));
  c10::SmallVector<std::optional<Worker<T>>, 1> workers;
  workers.resize(chunk_count);
  const bool is_transposed = TransposedWorker<T>::supports(plan);
  at::parallel_for(0, chunk_count, 1, [&](int64_t chunk, int64_t end_chunk) {
    for (; chunk < end_chunk; ++chunk) {
      int64_t first_task = task_count * chunk / chunk_count;
      const int64_t end_task = task_count * (chunk + 1) / chunk_count;
      if (is_transposed) {
        const int64_t block_count = (end_task - first_task) / TransposedWorker<T>::kRowCount;
        TransposedWorker<T>(plan, row_function, scalars, totals[chunk]).run_blocks(first_task, block_count);
        first_task += block_count * TransposedWorker<T>::kRowCount;
        if (first_task == end_task) continue;
      }
      workers[chunk].emplace(plan, row_function, scalars, totals[chunk]).run_tasks(first_task, end_task);
    }
  });
  for (size_t index = 0; index < plan.outputs.size(); ++index) {
    const Operand& output = plan.outputs[index];
    if (is_short_sum<T>(plan, output)) {
      store_sum<T>(output.tensor, chunk_count, [&](int64_t chunk) { return workers[chunk]->get_short_sum(index); });
    } else if (output.is_broadcast) {
      store_sum<double>(output.tensor, chunk_count, [&](int64_t chunk) { return totals[chunk][index].data(); });
    }
  }
}

}  // namespace

Tensors launch(const Program& program, c10::ArrayRef<Input> inputs, c10::ArrayRef<double> scalars,
               c10::ArrayRef<Output> outputs, const Preconditions& preconditions) {
  Plan plan(program.layout, inputs, outputs, preconditions);
  plan.coalesce_leading_dims();
  if (plan.dtype == at::kFloat) {
    execute_plan<float>(plan, program.float_function, scalars.data());
  } else {
    execute_plan<double>(plan, program.double_function, scalars.data());
  }
  ++kernel_counters.launches;
  return std::move(plan.results);
}

}  // namespace gradsmith::fusion
