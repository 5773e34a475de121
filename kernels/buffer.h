// The kernel's working memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <new>

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace agentsched {

// Memory that has never been written costs a page fault every 4 KiB, unless it comes in huge pages.
inline void ask_for_huge_pages([[maybe_unused]] void* start, [[maybe_unused]] std::size_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr std::size_t kHugePage = 2 << 20;
  if (std::align(kHugePage, kHugePage, start, bytes))
    madvise(start, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);
#endif
}

// Floats that start on a cache line. A small buffer is kept between calls, because fresh pages would cost a
// short prompt more than its attention.
class Buffer {
 public:
  float* reserve(std::size_t floats, bool huge_pages) {
    if (floats > floats_) {
      release();
      data_.reset(static_cast<float*>(::operator new(floats * sizeof(float), kLine)));
      floats_ = floats;
      if (huge_pages) ask_for_huge_pages(data_.get(), floats * sizeof(float));
    }
    return data_.get();
  }

  void release_if_large() {
    if (floats_ * sizeof(float) > kKeptBytes) release();
  }

 private:
  static constexpr std::align_val_t kLine{64};
  static constexpr std::size_t kKeptBytes = 32 << 20;

  struct Free {
    void operator()(float* data) const { ::operator delete(data, kLine); }
  };

  void release() {
    data_.reset();
    floats_ = 0;
  }

  std::unique_ptr<float, Free> data_;
  std::size_t floats_ = 0;
};

}  // namespace agentsched
