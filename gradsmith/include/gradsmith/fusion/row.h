// The API that generated row functions call.
//
// Every loop iteration accesses a full `Lanes`, so the last one reads and writes past the end of the
// row. rows.cpp guarantees that this memory is valid.
#pragma once

#include <gradsmith/fusion/launch.h>
#include <gradsmith/fusion/math.h>

namespace gradsmith::fusion {

// The index at which a loop iteration starts, and the width of its row.
struct Column {
  int64_t index, width;
  bool is_transposed = false;

  // Returns `lanes`, with `padding` in the lanes past the end of the row.
  template <typename T>
  Lanes<T> replace_tail(Lanes<T> lanes, Lanes<T> padding) const {
    return where(Lanes<T>::make_indices() < Lanes<T>(width - index), lanes, padding);
  }
};

// The range of one loop's iterations, and also its iterator.
template <typename T>
struct Columns {
  Column column;
  const PrefetchStream* prefetch_streams = nullptr;
  int64_t stream_count = 0;

  Columns begin() const { return *this; }
  std::default_sentinel_t end() const { return {}; }
  bool operator==(std::default_sentinel_t) const { return column.index >= column.width; }
  Column operator*() const { return column; }

  void operator++() {
    for (int64_t i = 0; i < stream_count; ++i) {
      const uintptr_t address = prefetch_streams[i].address + column.index * prefetch_streams[i].element_size;
      for (size_t line = 0; line < sizeof(Lanes<T>); line += 64) {
        __builtin_prefetch(reinterpret_cast<const void*>(address + line), 0, 2);
      }
    }
    column.index += Lanes<T>::kCount;
  }
};

// The branches on the format are predictable: they rarely change during a launch.
template <typename T>
struct Span : RowMemory {
  Lanes<T> operator[](Column column) const {
    if constexpr (std::is_same_v<T, float>) {
      if (format == Format::kBFloat16) return load_narrow(get_address<at::BFloat16>(column));
      if (format == Format::kHalf) return load_narrow(get_address<at::Half>(column));
    }
    return Lanes<T>::load(get_address<T>(column));
  }

  void store(Column column, Lanes<T> lanes) const {
    if constexpr (std::is_same_v<T, float>) {
      if (format == Format::kBFloat16) return store_narrow(lanes, get_address<at::BFloat16>(column));
      if (format == Format::kHalf) return store_narrow(lanes, get_address<at::Half>(column));
    }
    if (format == Format::kRunningSum) lanes = lanes + Lanes<T>::load(get_address<T>(column));
    lanes.store(get_address<T>(column));
  }

  template <typename Stored>
  Stored* get_address(Column column) const { return static_cast<Stored*>(data) + column.index; }
};

// Caches an expensive function of one input for as long as that input repeats across rows, as a weight does.
template <typename T>
struct Memo {
  Span<T> values;
  RowReuse reuse;

  template <typename Function>
  Lanes<T> operator()(Column column, const Function& function) const {
    if (reuse == RowReuse::kRepeated) return values[column];
    const Lanes<T> lanes = function();
    if (reuse == RowReuse::kFirstUse) values.store(column, lanes);
    return lanes;
  }
};

// Flushes its partial sums to a double every `kFlushInterval` elements, to bound the rounding error.
template <typename T>
class Sum {
 public:
  void add(Column column, Lanes<T> lanes) {
    const int64_t next = column.index + Lanes<T>::kCount;
    if (C10_LIKELY(next < column.width && next % kFlushInterval != 0)) {
      partial_ = partial_ + lanes;
    } else {
      const Lanes<T> sums = std::exchange(partial_, Lanes<T>(0)) + column.replace_tail(lanes, Lanes<T>(0));
      // A transposed block is shorter than `kFlushInterval`.
      result_ = column.is_transposed ? sums.fold(std::plus<>()) : Vector(total_ += sums.reduce(std::plus<>()));
    }
  }

  Lanes<T> result() const { return Lanes<T>::repeat(result_); }

 private:
  static constexpr int64_t kFlushInterval = 128 * Lanes<T>::kCount;
  using Vector = typename Lanes<T>::Vector;
  Lanes<T> partial_{0};
  Vector result_{T(0)};
  double total_ = 0;
};

template <typename T, bool kIsMaximum>
class Extremum {
 public:
  void add(Column column, Lanes<T> lanes) {
    if (C10_UNLIKELY(column.index + Lanes<T>::kCount > column.width)) lanes = column.replace_tail(lanes, extremum_);
    extremum_ = kIsMaximum ? maximum(extremum_, lanes) : minimum(extremum_, lanes);
    is_transposed_ = column.is_transposed;
  }

  Lanes<T> result() const {
    using Vector = typename Lanes<T>::Vector;
    const auto combine = [](auto a, auto b) { return kIsMaximum ? maximum(a, b) : minimum(a, b); };
    return Lanes<T>::repeat(is_transposed_ ? extremum_.fold(combine) : Vector(extremum_.reduce(combine)));
  }

 private:
  Lanes<T> extremum_{static_cast<T>(kIsMaximum ? -rt::kInf : rt::kInf)};
  bool is_transposed_ = false;
};

template <typename T>
using Largest = Extremum<T, true>;
template <typename T>
using Smallest = Extremum<T, false>;

template <typename T>
class Row {
 public:
  explicit Row(RowState<T>& state) : state_(state) {}

  Span<T> input(int index) const { return {state_.inputs[index]}; }
  Span<T> output(int index) const { return {state_.outputs[index]}; }
  bool wants(int output) const { return state_.outputs[output].width > 0; }
  Lanes<T> number(int index) const { return Lanes<T>(state_.scalars[index]); }
  int64_t count(int index) const { return static_cast<int64_t>(state_.scalars[index]); }

  // `value` and `set_value` access the operands that have one value per row.
  Lanes<T> value(int input) const {
    const T* const data = static_cast<const T*>(state_.inputs[input].data);
    return Lanes<T>::repeat(is_dry_run() ? Vector(T(0)) : state_.is_transposed ? Vector::loadu(data) : Vector(*data));
  }

  void set_value(int output, Lanes<T> lanes) const {
    if (is_dry_run()) return;
    if (state_.is_transposed) return lanes.vectors[0].store(state_.outputs[output].data);
    T& value = *static_cast<T*>(state_.outputs[output].data);
    value = state_.outputs[output].format == Format::kRunningSum ? value + lanes.get_first() : lanes.get_first();
  }

  int64_t width() const { return state_.width; }

  static Lanes<T> column_indices(Column column) {
    if (!column.is_transposed) return Lanes<T>::make_indices() + Lanes<T>(column.index);
    return Lanes<T>::generate([&](int i) { return Vector(T(i)) + Vector(T(column.index / Vector::size())); });
  }

  template <typename... Widths>
  static int64_t common_width(int64_t width, Widths... others) {
    if (((others != width) || ...)) throw KernelPreconditionError();
    return width;
  }

  // Returns the range of a loop over `width` elements, and assigns it some of the prefetch streams.
  Columns<T> columns(int64_t width) {
    ++state_.loop_count;
    const int64_t count = std::min(state_.streams_per_loop, state_.unassigned_stream_count);
    state_.unassigned_stream_count -= count;
    return {{0, is_dry_run() ? 0 : width, state_.is_transposed},
            state_.prefetch_streams + state_.unassigned_stream_count, count};
  }

  Span<T> scratch(int64_t width) {
    const int64_t start =
        std::exchange(state_.scratch_size, state_.scratch_size + (width / kLaneCount + 2) * kLaneCount);
    return {{is_dry_run() ? nullptr : state_.scratch + start, width}};
  }

  Memo<T> memo(Span<T> input) { return {scratch(input.reuse == RowReuse::kNone ? 0 : input.width), input.reuse}; }

  Span<T> slice(Span<T> span, int64_t start, int64_t end) const {
    const auto normalize_index = [&](int64_t index) {
      return std::clamp<int64_t>(index < 0 ? index + span.width : index, 0, span.width);
    };
    if (normalize_index(end) <= normalize_index(start)) throw KernelPreconditionError();
    const size_t element_size = span.format == Format::kComputeType ? sizeof(T) : sizeof(at::Half);
    char* const data = is_dry_run() ? nullptr : static_cast<char*>(span.data) + normalize_index(start) * element_size;
    return {{data, normalize_index(end) - normalize_index(start), span.format}};
  }

  Span<T> fill(Lanes<T> lanes, int64_t width) {
    const Span<T> filled = scratch(width);
    for (const Column column : columns(width)) filled.store(column, lanes);
    return filled;
  }

  template <typename... Spans>
  Span<T> cat(const Spans&... spans) {
    const Span<T> concatenated = scratch((spans.width + ...));
    int64_t start = 0;
    ((overwrite(concatenated, spans, start, start + spans.width), start += spans.width), ...);
    return concatenated;
  }

  // Copies `source` to `base[start:end]` in place. `base` must be a new span from `fill` or `cat`.
  [[gnu::noinline]] Span<T> overwrite(Span<T> base, Span<T> source, int64_t start, int64_t end) {
    const Span<T> target{{slice(base, start, end).data}};
    for (const Column column : columns(common_width(slice(base, start, end).width, source.width))) {
      target.store(column, C10_LIKELY(column.index + kLaneCount <= column.width)
                               ? source[column]
                               : column.replace_tail(source[column], target[column]));
    }
    return base;
  }

 private:
  using Vector = typename Lanes<T>::Vector;
  static constexpr int64_t kLaneCount = Lanes<T>::kCount;

  bool is_dry_run() const { return !state_.scratch; }

  RowState<T>& state_;
};

}  // namespace gradsmith::fusion
