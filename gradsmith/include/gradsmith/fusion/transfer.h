// Converts one row between a tensor's dtype and the compute dtype.
#pragma once

#include <gradsmith/fusion/lanes.h>
#include <gradsmith/fusion/launch.h>

namespace gradsmith::fusion {

template <typename T>
inline constexpr bool kIsNarrow = std::is_same_v<T, at::Half> || std::is_same_v<T, at::BFloat16>;

// Gathers `width` elements. Returns false if one is an integer that `T` cannot represent exactly.
template <typename T, typename Source>
bool read_row(const void* row, int64_t stride, int64_t width, T* __restrict destination) {
  const Source* __restrict source = static_cast<const Source*>(row);
  int64_t index = 0;
  if (stride == 0) {
    std::fill_n(destination, width, static_cast<T>(*source));
    index = width, width = 1;
  } else if (stride == 1) {
    if constexpr (kIsNarrow<Source> && std::is_same_v<T, float>) {
      for (; index + Lanes<T>::kCount <= width; index += Lanes<T>::kCount)
        load_narrow(source + index).store(destination + index);
    }
    for (; index < width; ++index) destination[index] = static_cast<T>(source[index]);
  }
  for (; index < width; ++index) destination[index] = static_cast<T>(source[index * stride]);
  if constexpr (std::is_integral_v<Source> && sizeof(Source) >= 4) {
    constexpr T kLimit = int64_t{1} << std::numeric_limits<T>::digits;
    return std::all_of(destination, destination + width, [](T value) { return std::abs(value) < kLimit; });
  }
  return true;
}

template <typename T, typename Destination>
void write_row(const T* __restrict source, int64_t width, void* row) {
  Destination* __restrict destination = static_cast<Destination*>(row);
  int64_t index = 0;
  if constexpr (kIsNarrow<Destination> && std::is_same_v<T, float>) {
    for (; index + Lanes<T>::kCount <= width; index += Lanes<T>::kCount)
      store_narrow(Lanes<T>::load(source + index), destination + index);
  }
  for (; index < width; ++index) destination[index] = static_cast<Destination>(source[index]);
}

// Adds `source` to `totals` elementwise, or with a `stride` of 0, adds its sum to `totals[0]`.
template <typename T>
void add_row(const T* __restrict source, int64_t width, int64_t stride, double* __restrict totals) {
  if (stride != 0) {
#pragma omp simd
    for (int64_t index = 0; index < width; ++index) totals[index] += source[index];
    return;
  }
  double total = 0;
#pragma omp simd reduction(+ : total)
  for (int64_t index = 0; index < width; ++index) total += source[index];
  *totals += total;
}

template <typename T>
using RowReader = bool (*)(const void*, int64_t, int64_t, T*);
template <typename T>
using RowWriter = void (*)(const T*, int64_t, void*);

template <typename T>
RowReader<T> get_row_reader(at::ScalarType dtype) {
  switch (dtype) {
    case at::kHalf: return read_row<T, at::Half>;
    case at::kBFloat16: return read_row<T, at::BFloat16>;
    case at::kFloat:
    case at::kDouble: return read_row<T, T>;
    case at::kBool:
    case at::kByte: return read_row<T, uint8_t>;
    case at::kInt: return read_row<T, int32_t>;
    case at::kLong: return read_row<T, int64_t>;
    default: throw KernelPreconditionError();
  }
}

template <typename T>
RowWriter<T> get_row_writer(at::ScalarType dtype) {
  switch (dtype) {
    case at::kHalf: return write_row<T, at::Half>;
    case at::kBFloat16: return write_row<T, at::BFloat16>;
    case at::kFloat: return write_row<T, float>;
    default: return write_row<T, double>;
  }
}

}  // namespace gradsmith::fusion
