// The transport between the ranks of one host: a ring buffer in shared memory for each channel.
#include "transport/transport.hpp"

#include <algorithm>
#include <atomic>
#include <bit>
#include <cstring>

namespace allfold::transport {
namespace {

/// Bytes written and read so far. The ring's memory follows them.
struct alignas(128) RingCursors {
  std::atomic<std::uint64_t> written;
  alignas(128) std::atomic<std::uint64_t> read;
};

/// There is a ring for each pair of ranks, so they shrink as the ranks grow.
std::size_t ring_bytes_for(std::size_t ranks) {
  constexpr std::size_t address_space = 256 << 20;
  return std::bit_floor(
      std::clamp<std::size_t>(address_space / (ranks * ranks * channels), 1 << 10, 128 << 10));
}

class SharedMemoryTransport final : public Transport {
 public:
  SharedMemoryTransport(bootstrap::Bootstrap& bootstrap, const std::vector<int>& members)
      : own_(bootstrap.rank()),
        members_(members),
        index_of_(members.back() + 1),
        capacity_(ring_bytes_for(members.size())),
        memory_(bootstrap.share_memory("allfold-rings", members.size() * members.size() * channels *
                                                            (sizeof(RingCursors) + capacity_))),
        ends_(2 * members.size() * channels) {
    for (std::size_t index = 0; index < members.size(); ++index) index_of_[members[index]] = index;
  }

  bool advance(TransportRequest& request) override {
    const std::size_t peer = index_of_[request.peer];
    RingEnd& end = ends_[2 * (peer * channels + request.channel) + (request.sends ? 1 : 0)];
    if (end.request == nullptr) end = {&request, end.position};
    if (end.request != &request) return false;

    RingCursors& ring =
        request.sends ? cursors(own_, peer, request.channel) : cursors(peer, own_, request.channel);
    const std::uint64_t start = end.position;
    const std::uint64_t limit = request.sends
                                    ? ring.read.load(std::memory_order_acquire) + capacity_
                                    : ring.written.load(std::memory_order_acquire);
    const std::size_t room = std::min<std::uint64_t>(limit - start, capacity_ / 2);
    if (!end.has_header) {
      if (room < sizeof(MessageHeader)) return false;
      MessageHeader header = request.header;
      move(ring, end, request.sends, reinterpret_cast<std::byte*>(&header), sizeof header);
      if (header != request.header) request.unexpected = header;
      if (request.unexpected) return true;
      end.has_header = true;
    }
    const std::size_t bytes =
        std::min(room - (end.position - start), request.header.bytes - end.moved);
    move(ring, end, request.sends, request.data + end.moved, bytes);
    end.moved += bytes;
    if (end.position == start) return false;
    (request.sends ? ring.written : ring.read).store(end.position, std::memory_order_release);
    request.done = end.moved == request.header.bytes;
    if (request.done) end.request = nullptr;
    return true;
  }

  [[nodiscard]] bool has_message(int peer, int channel) const override {
    const RingCursors& ring = cursors(index_of_[peer], own_, channel);
    return ring.written.load() != ring.read.load();
  }

 private:
  /// This rank's end of a ring.
  struct RingEnd {
    const TransportRequest* request = nullptr;
    std::uint64_t position = 0;
    bool has_header = false;
    std::size_t moved = 0;
  };

  [[nodiscard]] RingCursors& cursors(std::size_t from, std::size_t to, int channel) const {
    const std::size_t ring = (from * members_.size() + to) * channels + channel;
    return *reinterpret_cast<RingCursors*>(memory_->data() +
                                           ring * (sizeof(RingCursors) + capacity_));
  }

  void move(RingCursors& ring, RingEnd& end, bool sends, std::byte* data, std::size_t bytes) const {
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
  std::vector<RingEnd> ends_;
};

}  // namespace

std::unique_ptr<Transport> make_shared_memory_transport(bootstrap::Bootstrap& host) {
  return std::make_unique<SharedMemoryTransport>(host, host.members());
}

}  // namespace allfold::transport
