// Selects between composites and kernels. Mirrors eager/controller.py.
#pragma once

#include <ATen/ThreadLocalPythonObjects.h>
#include <c10/core/GradMode.h>
#include <c10/core/ScalarType.h>

#include <atomic>
#include <set>
#include <string>

// ATen/autocast_mode.h declares these too, but includes every operator's header.
namespace at::autocast {
TORCH_API bool is_autocast_enabled(at::DeviceType device_type);
TORCH_API c10::ScalarType get_autocast_dtype(at::DeviceType device_type);
}  // namespace at::autocast

namespace gradsmith {

class Controller {
 public:
  // A scope guard: this thread runs gradients as composites, except for the ops in `skip`.
  class Composite {
   public:
    explicit Composite(bool enabled = true, std::set<std::string> skip = {})
        : enabled_(enabled), skip_(std::move(skip)), outer_(std::exchange(innermost_, this)) {}
    Composite(const Composite&) = delete;
    ~Composite() { innermost_ = outer_; }

   private:
    friend class Controller;
    bool enabled_;
    std::set<std::string> skip_;
    const Composite* outer_;
  };

  // `op` is "namespace::name". Outside any `Composite`, the thread's Python setting applies.
  static bool prefers_composite(std::string_view op) {
    const std::string_view name = op.substr(op.find("::") + 2);
    if (innermost_) return innermost_->enabled_ && !innermost_->skip_.contains(std::string(name));
    using PythonState = at::impl::ThreadLocalPythonObjects;
    return PythonState::contains("gradsmith") && !PythonState::contains("gradsmith:" + std::string(name));
  }

  static std::string unique_name(const std::string& stem = "tensor") {
    static std::atomic<uint64_t> counter;
    return stem + "_" + std::to_string(counter++);
  }

  static bool has_grad() { return c10::GradMode::is_enabled(); }

  static std::optional<c10::ScalarType> autocast_dtype(at::DeviceType device = at::kCPU) {
    if (!at::autocast::is_autocast_enabled(device)) return std::nullopt;
    return at::autocast::get_autocast_dtype(device);
  }

 private:
  static inline thread_local const Composite* innermost_ = nullptr;
};

}  // namespace gradsmith
