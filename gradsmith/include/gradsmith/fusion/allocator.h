// Allocates the outputs of fused kernels.
//
// malloc returns large blocks to the operating system, and the page faults of a new block take longer
// than most kernels. Freed blocks are therefore pooled, and reused for outputs of the same size.
#pragma once

#include <ATen/EmptyTensor.h>
#include <c10/core/CPUAllocator.h>
#include <sys/mman.h>

#include <cstdlib>
#include <deque>
#include <mutex>

namespace gradsmith::fusion {

class RecyclingAllocator final : public c10::Allocator {
 public:
  static constexpr size_t kMinPooledBytes = 1 << 20;  // Smaller requests use PyTorch's allocator.

  // The instance of this library. It is never destroyed, because tensors may outlive static objects.
  static RecyclingAllocator& get_instance() {
    static auto* const allocator = new RecyclingAllocator;
    return *allocator;
  }

  c10::DataPtr allocate(size_t bytes) override {
    Block* block = bytes < kMinPooledBytes ? nullptr : try_reuse_block(bytes);
    if (!block && bytes >= kMinPooledBytes) block = Block::map(bytes);
    if (!block) return c10::GetDefaultCPUAllocator()->allocate(bytes);
    c10::profiledCPUMemoryReporter().New(block + 1, bytes);
    return {block + 1, block + 1, release_block, c10::DeviceType::CPU};
  }

  void copy_data(void* destination, const void* source, size_t bytes) const override {
    default_copy_data(destination, source, bytes);
  }

 private:
  // The header that precedes the data. It is aligned to a huge page, which malloc does not guarantee.
  struct alignas(64) Block {
    static constexpr size_t kHugePageBytes = 2 << 20;

    size_t bytes;
    void* mapping;

    static size_t get_mapping_size(size_t bytes) { return kHugePageBytes + sizeof(Block) + bytes; }

    static Block* map(size_t bytes) {
      void* const mapping =
          mmap(nullptr, get_mapping_size(bytes), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
      if (mapping == MAP_FAILED) return nullptr;
      void* const start =
          reinterpret_cast<void*>((reinterpret_cast<uintptr_t>(mapping) + kHugePageBytes - 1) & -kHugePageBytes);
#ifdef MADV_HUGEPAGE
      madvise(start, bytes & -kHugePageBytes, MADV_HUGEPAGE);
#endif
      return new (start) Block{bytes, mapping};
    }

    void unmap() { munmap(mapping, get_mapping_size(bytes)); }
  };

  RecyclingAllocator() {
    const char* const mebibytes = std::getenv("GRADSMITH_SPARE_MIB");
    max_free_bytes_ = (mebibytes ? std::strtoull(mebibytes, nullptr, 10) : 256) << 20;
  }

  static void release_block(void* data) {
    c10::profiledCPUMemoryReporter().Delete(data);
    Block* const block = static_cast<Block*>(data) - 1;
    if (!get_instance().try_recycle_block(block)) block->unmap();
  }

  // Neither function blocks on `mutex_`: in a forked child it may remain locked forever.
  Block* try_reuse_block(size_t bytes) {
    const std::unique_lock lock(mutex_, std::try_to_lock);
    if (!lock) return nullptr;
    const auto match = std::ranges::find(free_blocks_, bytes, &Block::bytes);
    if (match == free_blocks_.end()) return nullptr;
    Block* const block = *match;
    free_blocks_.erase(match);
    free_bytes_ -= bytes;
    return block;
  }

  bool try_recycle_block(Block* block) {
    const std::unique_lock lock(mutex_, std::try_to_lock);
    if (!lock || block->bytes > max_free_bytes_) return false;
    free_blocks_.push_front(block);
    for (free_bytes_ += block->bytes; free_bytes_ > max_free_bytes_; free_blocks_.pop_back()) {
      free_bytes_ -= free_blocks_.back()->bytes;
      free_blocks_.back()->unmap();
    }
    return true;
  }

  std::mutex mutex_;
  std::deque<Block*> free_blocks_;  // The most recently freed block is first.
  size_t free_bytes_ = 0, max_free_bytes_;
};

// The one `RecyclingAllocator` that all gradsmith libraries in the process use. Defined in backend.cpp.
c10::Allocator* get_shared_allocator();

inline at::TensorBase allocate_output(at::IntArrayRef shape, at::ScalarType dtype) {
  const size_t bytes = c10::multiply_integers(shape) * c10::elementSize(dtype);
  // A CPU allocator that the program has installed takes precedence.
  if (bytes < RecyclingAllocator::kMinPooledBytes || c10::GetCPUAllocator() != c10::GetDefaultCPUAllocator()) {
    return at::detail::empty_cpu(shape, dtype);
  }
  return at::detail::empty_generic(shape, get_shared_allocator(), c10::DispatchKeySet(c10::DispatchKey::CPU),
                                   dtype, std::nullopt);
}

}  // namespace gradsmith::fusion
