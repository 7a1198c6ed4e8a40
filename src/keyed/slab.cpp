#include "keyed/slab.hpp"

#include <array>
#include <atomic>
#include <cstdint>
#include <new>
#include <utility>

#include "util/math.hpp"

namespace allfold::keyed {
namespace {

/// A slab is aligned to its size, so a record's address leads to it.
constexpr std::size_t slab_bytes = 16 << 10;
constexpr std::size_t record_alignment = 64;

#ifdef __SANITIZE_ADDRESS__
/// The sanitizer must see each record.
constexpr std::size_t longest_record = 0;
#else
constexpr std::size_t longest_record = 1 << 10;
#endif

struct alignas(record_alignment) Slab {
  /// Bytes that have not been returned, the uncut ones included.
  std::atomic<std::size_t> out{slab_bytes - record_alignment};
};

/// malloc would hand their pages back to the system. There is no lock for a fork to leave held.
std::array<std::atomic<void*>, 128> spare_slabs{};

Slab* make_slab() {
  for (std::atomic<void*>& slot : spare_slabs) {
    if (slot.load(std::memory_order_relaxed) == nullptr) continue;
    if (void* spare = slot.exchange(nullptr)) return new (spare) Slab;
  }
  return new (::operator new (slab_bytes, std::align_val_t{slab_bytes})) Slab;
}

void give_back(Slab* slab, std::size_t bytes) {
  if (slab->out.fetch_sub(bytes, std::memory_order_acq_rel) != bytes) return;
  for (std::atomic<void*>& slot : spare_slabs) {
    void* none = slot.load(std::memory_order_relaxed);
    if (none == nullptr && slot.compare_exchange_strong(none, slab)) return;
  }
  ::operator delete (slab, std::align_val_t{slab_bytes});
}

/// It has no destructor, so it still works while its thread's other variables are destroyed.
struct SlabCursor {
  void drop_slab() {
    if (left > 0) give_back(slab, std::exchange(left, 0));
  }

  Slab* slab = nullptr;
  std::size_t left = 0;
  bool thread_has_ended = false;
};

thread_local constinit SlabCursor cursor;

struct EndOfThread {
  ~EndOfThread() {
    cursor.drop_slab();
    cursor.thread_has_ended = true;
  }
};

std::size_t aligned_size(std::size_t bytes) { return round_up(bytes, record_alignment); }

bool fits_slab(std::size_t bytes) { return bytes > 0 && bytes <= longest_record; }

}  // namespace

void* take_from_slab(std::size_t bytes) {
  if (!fits_slab(bytes)) return ::operator new(bytes);
  SlabCursor& own = cursor;
  if (own.left < aligned_size(bytes)) {
    static thread_local const EndOfThread end_of_thread;
    own.drop_slab();
    own.slab = make_slab();
    own.left = slab_bytes - record_alignment;
  }
  void* record = reinterpret_cast<std::byte*>(own.slab) + slab_bytes - own.left;
  own.left -= aligned_size(bytes);
  if (own.thread_has_ended) own.drop_slab();
  return record;
}

void return_to_slab(void* memory, std::size_t bytes) noexcept {
  if (!fits_slab(bytes)) return ::operator delete(memory);
  const std::uintptr_t start = reinterpret_cast<std::uintptr_t>(memory) / slab_bytes * slab_bytes;
  give_back(reinterpret_cast<Slab*>(start), aligned_size(bytes));
}

}  // namespace allfold::keyed
