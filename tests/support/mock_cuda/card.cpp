#include "card.h"

#include <sys/mman.h>

#include <map>
#include <mutex>

Card mock_card;

namespace {

struct Region {
  size_t bytes;
  Place place;
};

std::mutex mutex;
// Never destroyed, since torch frees memory while the process exits.
auto& regions = *new std::map<const char*, Region>;

std::atomic<int64_t>& counter_of(Place place) {
  return place == Place::kDevice ? mock_card.used_bytes : mock_card.pinned_bytes;
}

}  // namespace

bool take(Place place, int64_t bytes) {
  std::lock_guard lock(mutex);
  const int64_t free = place == Place::kDevice
                           ? mock_card.free_bytes()
                           : mock_card.pinned_limit_bytes - mock_card.pinned_bytes;
  if (bytes > free) return false;
  counter_of(place) += bytes;
  return true;
}

void give_back(Place place, int64_t bytes) { counter_of(place) -= bytes; }

void add_region(void* start, size_t bytes, Place place) {
  std::lock_guard lock(mutex);
  regions[static_cast<char*>(start)] = {bytes, place};
}

size_t remove_region(void* start, Place place) {
  std::lock_guard lock(mutex);
  const auto found = regions.find(static_cast<char*>(start));
  if (found == regions.end() || found->second.place != place) return 0;
  return regions.extract(found).mapped().bytes;
}

Place place_of(const void* address) {
  std::lock_guard lock(mutex);
  const auto byte = static_cast<const char*>(address);
  const auto next = regions.upper_bound(byte);
  if (next == regions.begin()) return Place::kNowhere;
  const auto& [start, region] = *std::prev(next);
  return byte < start + region.bytes ? region.place : Place::kNowhere;
}

void* map_pages(void* start, size_t bytes, int protection) {
  const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (start ? MAP_FIXED : 0);
  void* pages = mmap(start, bytes, protection, flags, -1, 0);
  return pages == MAP_FAILED ? nullptr : pages;
}

void* new_handle() {
  static std::atomic<uintptr_t> last{0x1000};
  return reinterpret_cast<void*>(last += 16);
}
