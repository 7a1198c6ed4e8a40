#include "transport/rings.hpp"

#include <algorithm>
#include <atomic>
#include <bit>
#include <cstring>

namespace allfold::transport {
namespace {

/// Bytes written and read so far. The ring's memory follows them.
struct alignas(128) Cursors {
  std::atomic<std::uint64_t> written;
  alignas(128) std::atomic<std::uint64_t> read;
};

/// There is a ring for each pair of ranks, so they shrink as the ranks grow.
std::size_t ring_bytes_for(std::size_t ranks) {
  constexpr std::size_t address_space = 256 << 20;
  return std::bit_floor(
      std::clamp<std::size_t>(address_space / (ranks * ranks * lanes), 1 << 10, 128 << 10));
}

class Rings final : public Wires {
 public:
  Rings(bootstrap::Bootstrap& bootstrap, const std::vector<int>& members)
      : own_(bootstrap.rank()),
        members_(members),
        index_of_(members.back() + 1),
        capacity_(ring_bytes_for(members.size())),
        memory_(bootstrap.share_memory("allfold-rings", members.size() * members.size() * lanes *
                                                            (sizeof(Cursors) + capacity_))),
        ends_(2 * members.size() * lanes) {
    for (std::size_t index = 0; index < members.size(); ++index) index_of_[members[index]] = index;
  }

  bool advance(Parcel& parcel) override {
    const std::size_t peer = index_of_[parcel.peer];
    End& end = ends_[2 * (peer * lanes + parcel.lane) + (parcel.sends ? 1 : 0)];
    if (end.parcel == nullptr) end = {&parcel, end.position};
    if (end.parcel != &parcel) return false;

    Cursors& ring =
        parcel.sends ? cursors(own_, peer, parcel.lane) : cursors(peer, own_, parcel.lane);
    const std::uint64_t start = end.position;
    const std::uint64_t limit = parcel.sends ? ring.read.load(std::memory_order_acquire) + capacity_
                                             : ring.written.load(std::memory_order_acquire);
    const std::size_t room = std::min<std::uint64_t>(limit - start, capacity_ / 2);
    if (!end.stamped) {
      if (room < sizeof(Stamp)) return false;
      Stamp stamp = parcel.stamp;
      move(ring, end, parcel.sends, reinterpret_cast<std::byte*>(&stamp), sizeof stamp);
      if (stamp != parcel.stamp) parcel.unexpected = stamp;
      if (parcel.unexpected) return true;
      end.stamped = true;
    }
    const std::size_t bytes =
        std::min(room - (end.position - start), parcel.stamp.bytes - end.moved);
    move(ring, end, parcel.sends, parcel.data + end.moved, bytes);
    end.moved += bytes;
    if (end.position == start) return false;
    (parcel.sends ? ring.written : ring.read).store(end.position, std::memory_order_release);
    parcel.done = end.moved == parcel.stamp.bytes;
    if (parcel.done) end.parcel = nullptr;
    return true;
  }

  [[nodiscard]] bool has_parcel(int peer, int lane) const override {
    const Cursors& ring = cursors(index_of_[peer], own_, lane);
    return ring.written.load() != ring.read.load();
  }

 private:
  /// This rank's end of a ring.
  struct End {
    const Parcel* parcel = nullptr;
    std::uint64_t position = 0;
    bool stamped = false;
    std::size_t moved = 0;
  };

  [[nodiscard]] Cursors& cursors(std::size_t from, std::size_t to, int lane) const {
    const std::size_t ring = (from * members_.size() + to) * lanes + lane;
    return *reinterpret_cast<Cursors*>(memory_->data() + ring * (sizeof(Cursors) + capacity_));
  }

  void move(Cursors& ring, End& end, bool sends, std::byte* data, std::size_t bytes) const {
    for (std::size_t at = 0; at < bytes;) {
      const std::size_t offset = end.position % capacity_;
      const std::size_t part = std::min(bytes - at, capacity_ - offset);
      std::byte* shared = reinterpret_cast<std::byte*>(&ring + 1) + offset;
      std::memcpy(sends ? shared : data + at, sends ? data + at : shared, part);
      at += part;
      end.position += part;
    }
  }

  std::size_t own_;
  std::vector<int> members_;
  std::vector<std::size_t> index_of_;
  std::size_t capacity_;
  std::shared_ptr<bootstrap::SharedMemory> memory_;
  std::vector<End> ends_;
};

}  // namespace

std::unique_ptr<Wires> make_rings(bootstrap::Bootstrap& bootstrap,
                                  const std::vector<int>& members) {
  return std::make_unique<Rings>(bootstrap, members);
}

}  // namespace allfold::transport
