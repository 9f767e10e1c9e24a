// Repeats the Triton launches of an op without entering Python. eager/native_launch.py is the other side.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty.h>
#include <c10/core/DeviceGuard.h>
#include <gradsmith/eager/utils.h>

#include <bit>
#include <mutex>
#include <unordered_map>

namespace gradsmith::eager {

// One kernel launch. Its fields are those of `DriverLaunch` in gpu/driver_launch.py.
class DriverLaunch {
 public:
  explicit DriverLaunch(const IValue& description) {
    const auto fields = unbox<std::vector<std::vector<int64_t>>>(description);
    const auto& header = fields.at(0);
    launch_kernel_ = reinterpret_cast<LaunchKernel>(header.at(0));
    function_ = reinterpret_cast<void*>(header.at(1));
    program_count_ = header.at(2), thread_count_ = header.at(3), shared_bytes_ = header.at(4);
    pointer_slots_ = fields.at(1), scalar_bits_ = fields.at(2);
  }

  // Returns false if the driver reports an error, as it does on a thread that has no context yet.
  bool run(c10::ArrayRef<const void*> addresses, void* stream) const {
    c10::SmallVector<const void*, 48> parameters;
    for (const int64_t slot : pointer_slots_) parameters.push_back(&addresses[slot]);
    // A 32-bit parameter is the low half of its entry, which comes first in memory.
    static_assert(std::endian::native == std::endian::little);
    for (const int64_t& bits : scalar_bits_) parameters.push_back(&bits);
    return launch_kernel_(function_, program_count_, 1, 1, thread_count_, 1, 1, shared_bytes_, stream,
                          parameters.data(), nullptr) == 0;
  }

 private:
  // The type of `cuLaunchKernel`. Python passes its address, so the library needs no CUDA toolkit.
  using LaunchKernel = int (*)(void*, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void*,
                               const void**, void**);

  LaunchKernel launch_kernel_;
  void* function_;
  unsigned program_count_, thread_count_, shared_bytes_;
  std::vector<int64_t> pointer_slots_, scalar_bits_;
};

// The launches of one forward or backward. Its slots number the allocations, and then the values of the call.
struct Replay {
  c10::Device device;
  Tensors allocations;  // Meta tensors.
  std::vector<DriverLaunch> launches;
  std::vector<int64_t> result_slots;  // -1 stands for an absent result.

  std::optional<Tensors> run(c10::ArrayRef<IValue> values) const {
    const c10::DeviceGuard device_guard(device);
    c10::SmallVector<Tensor, 8> tensors;
    c10::SmallVector<const void*, 24> addresses;
    for (const Tensor& allocation : allocations) {
      tensors.push_back(at::empty(allocation.sizes(), at::dtype(allocation.dtype()).device(device)));
      addresses.push_back(tensors.back().mutable_data_ptr());
    }
    for (const IValue& value : values) addresses.push_back(get_address(value));
    void* const stream =
        device.is_cpu() ? nullptr : c10::impl::getDeviceGuardImpl(device.type())->getStream(device).native_handle();
    for (const DriverLaunch& launch : launches) {
      if (!launch.run(addresses, stream)) return std::nullopt;
    }
    kernel_counters.launches += std::ssize(launches);
    return rt::map([&](int64_t slot) { return slot < 0 ? Tensor() : tensors[slot]; }, result_slots);
  }

  static const void* get_address(const IValue& value) {
    return value.isTensor() && value.toTensor().has_storage() ? value.toTensor().const_data_ptr() : nullptr;
  }
};

// Python runs the first call with each layout, and describes its launches if they can be repeated.
class TritonLauncher {
 public:
  TritonLauncher(const char* op_name, c10::DeviceType device_type) : op_name_(op_name), device_type_(device_type) {}

  bool accepts(c10::ArrayRef<IValue> values) const { return are_plain_tensors(values, device_type_); }

  // Runs the forward if `needs_input_grad` is empty. Otherwise `values` are the arguments, the results and their
  // gradients, and it returns one gradient for each argument.
  Tensors run(c10::ArrayRef<IValue> values, const std::vector<bool>& needs_input_grad = {}) {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    std::string key(needs_input_grad.begin(), needs_input_grad.end());
    key += '.';
    const bool is_cacheable = std::ranges::all_of(values, [&](const IValue& value) { return extend_key(key, value); });
    if (const auto replay = is_cacheable ? find_replay(key) : nullptr) {
      if (auto results = replay->run(values)) return *std::move(results);
    }
    const Values reply = call_python(values, needs_input_grad);
    if (is_cacheable && !reply[1].isNone()) {
      auto launches = rt::map([](const IValue& launch) { return DriverLaunch(launch); }, reply[3].toListRef().vec());
      insert_replay(key, {reply[1].toDevice(), unbox<Tensors>(reply[2]), launches, reply[4].toIntVector()});
    }
    return unbox<Tensors>(reply[0]);
  }

 private:
  static constexpr size_t kMaxCacheSize = 1024;
  static constexpr uintptr_t kAlignment = 16;  // `ALIGNMENT` in gpu/executors.py.

  template <typename... Fields>
  static void append_bytes(std::string& key, const Fields&... fields) {
    (key.append(reinterpret_cast<const char*>(&fields), sizeof fields), ...);
  }

  // Appends all that a replay assumes of `value`. Returns false if its type has no key.
  static bool extend_key(std::string& key, const IValue& value) {
    if (value.isNone() || (value.isTensor() && !value.toTensor().defined())) {
      append_bytes(key, 'n');
    } else if (value.isTensor()) {
      const Tensor& tensor = value.toTensor();
      const auto address = reinterpret_cast<uintptr_t>(Replay::get_address(value));
      append_bytes(key, 't', tensor.scalar_type(), tensor.device().index(), tensor.has_storage(), address == 0,
                   address % kAlignment, tensor.dim());
      for (int64_t dim = 0; dim < tensor.dim(); ++dim) append_bytes(key, tensor.sizes()[dim], tensor.strides()[dim]);
    } else if (value.isInt()) {
      append_bytes(key, 'i', value.toInt());
    } else if (value.isDouble()) {
      append_bytes(key, 'd', value.toDouble());
    } else if (value.isBool()) {
      append_bytes(key, 'b', value.toBool());
    } else if (value.isString()) {
      append_bytes(key, 's', value.toStringRef().size());
      key += value.toStringRef();
    } else if (value.isList()) {
      append_bytes(key, 'l', value.toListRef().size());
      return std::ranges::all_of(value.toListRef(), [&](const IValue& element) { return extend_key(key, element); });
    } else {
      return false;
    }
    return true;
  }

  Values call_python(c10::ArrayRef<IValue> values, const std::vector<bool>& needs_input_grad) const {
    c10::impl::GenericList list(c10::AnyType::get());
    std::vector<int64_t> metadata_indices;
    for (const IValue& value : values) {
      if (value.isTensor() && is_metadata_tensor(value.toTensor())) metadata_indices.push_back(std::ssize(list));
      list.push_back(value);
    }
    c10::Stack stack{op_name_, list, metadata_indices, needs_input_grad};
    c10::Dispatcher::singleton()
        .findSchemaOrThrow("gradsmith_eager::run_triton", "")
        .callBoxedForDispatchKey(c10::DispatchKey::CPU, stack);
    return stack;
  }

  std::shared_ptr<const Replay> find_replay(const std::string& key) {
    const std::lock_guard lock(mutex_);
    const auto entry = replays_.find(key);
    return entry == replays_.end() ? nullptr : entry->second;
  }

  void insert_replay(const std::string& key, Replay replay) {
    // Freeing a tensor that Python created takes the GIL, so the old entries outlive the lock.
    decltype(replays_) evicted;
    auto entry = std::make_shared<const Replay>(std::move(replay));
    const std::lock_guard lock(mutex_);
    if (replays_.size() >= kMaxCacheSize) evicted.swap(replays_);
    replays_[key].swap(entry);
  }

  std::string op_name_;
  c10::DeviceType device_type_;
  std::mutex mutex_;
  std::unordered_map<std::string, std::shared_ptr<const Replay>> replays_;
};

}  // namespace gradsmith::eager
