// The one card of the mock: its counters, and the memory that it hands out.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>

// `Card` in __init__.py has the same layout, and describes the fields.
struct Card {
  std::atomic<int64_t> total_bytes{16LL << 30};
  std::atomic<int64_t> used_bytes;
  std::atomic<int64_t> others_bytes;
  std::atomic<int64_t> pinned_bytes;
  std::atomic<int64_t> pinned_limit_bytes{INT64_MAX};
  std::atomic<int64_t> has_virtual_memory{1};
  std::atomic<int64_t> synchronizations;
  std::atomic<int64_t> tensor_limit_bytes{INT64_MAX};
  std::atomic<int64_t> tensor_allocations;
  std::atomic<int64_t> failing_allocation;
  std::atomic<int64_t> injected_failures;

  int64_t free_bytes() const {
    const int64_t free = total_bytes - used_bytes - others_bytes;
    return free > 0 ? free : 0;
  }
};

extern "C" Card mock_card;

// A card hands out its memory in pages of this size.
constexpr size_t kPageBytes = 2 << 20;

enum class Place { kNowhere, kDevice, kPinnedHost };

// Counts memory as taken, or returns false if that much is not free.
bool take(Place place, int64_t bytes);
void give_back(Place place, int64_t bytes);

// Regions are the ranges of addresses that a kernel may touch.
void add_region(void* start, size_t bytes, Place place);
// Returns the region's size, or 0 if no region in that place starts there.
size_t remove_region(void* start, Place place);
Place place_of(const void* address);

// Fresh pages, at `start` unless that is null. They cost nothing until they are written.
void* map_pages(void* start, size_t bytes, int protection);

// A distinct value for a stream, an event or a board, none of which has any state.
void* new_handle();
