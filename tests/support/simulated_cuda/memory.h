// The device's memory: host memory behind an allocator that counts, and fails as CUDA's does.
#pragma once

#include <c10/core/Allocator.h>

#include <atomic>
#include <cstdlib>
#include <cstring>
#include <string>

// Python reads and writes this through ctypes. Keep it in step with `Memory` in __init__.py.
struct Memory {
  std::atomic<int64_t> used_bytes{0};
  std::atomic<int64_t> peak_bytes{0};
  std::atomic<int64_t> limit_bytes{16LL << 30};
  std::atomic<int64_t> total_bytes{16LL << 30};
  std::atomic<int64_t> allocations{0};
  std::atomic<int64_t> failing_allocation{0};  // Fails when `allocations` reaches this.
  std::atomic<int64_t> failures{0};
  std::atomic<int64_t> synchronizations{0};
  std::atomic<int64_t> kernels{0};
};

extern "C" {
Memory simulated_memory;
}

namespace simulated {

const c10::Device kDevice(c10::kCUDA, 0);

class CappedAllocator : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t requested) override {
    if (requested == 0) return {nullptr, nullptr, &release, kDevice};
    auto& memory = simulated_memory;
    const int64_t size = (requested + kBlock - 1) / kBlock * kBlock;
    const bool chosen_to_fail = ++memory.allocations == memory.failing_allocation;
    if (chosen_to_fail || memory.used_bytes + size > memory.limit_bytes) fail(size);

    auto* header = static_cast<char*>(std::aligned_alloc(kHeader, kHeader + size));
    if (header == nullptr) fail(size);
    *reinterpret_cast<int64_t*>(header) = size;
    const int64_t used = memory.used_bytes += size;
    if (used > memory.peak_bytes) memory.peak_bytes = used;
    return {header + kHeader, header, &release, kDevice};
  }

  void copy_data(void* to, const void* from, size_t size) const override {
    std::memcpy(to, from, size);
  }

 private:
  static constexpr int64_t kBlock = 512;  // CUDA's caching allocator rounds up to this too.
  static constexpr int64_t kHeader = 64;  // Holds the block's size, and keeps the data aligned.

  static void release(void* header) {
    if (header == nullptr) return;
    simulated_memory.used_bytes -= *static_cast<int64_t*>(header);
    std::free(header);
  }

  // The message presents the cap as the card's size, so that a test can stand for a small card.
  [[noreturn]] static void fail(int64_t size) {
    auto& memory = simulated_memory;
    memory.failures++;
    const int64_t free = std::max<int64_t>(memory.limit_bytes - memory.used_bytes, 0);
    C10_THROW_ERROR(OutOfMemoryError,
                    "CUDA out of memory. Tried to allocate " + format_size(size) +
                        ". GPU 0 has a total capacity of " + format_size(memory.limit_bytes) +
                        " of which " + format_size(free) + " is free. Of the allocated memory " +
                        format_size(memory.used_bytes) + " is allocated by PyTorch, and 0 bytes " +
                        "is reserved by PyTorch but unallocated.");
  }

  static std::string format_size(int64_t bytes) {
    if (bytes < 1024) return std::to_string(bytes) + " bytes";
    double size = bytes / 1024.0;
    const char* unit = "KMG";
    for (; size >= 1024 && unit[1]; unit++) size /= 1024;
    char text[32];
    snprintf(text, sizeof text, "%.2f %ciB", size, *unit);
    return text;
  }
};

CappedAllocator allocator;

}  // namespace simulated
