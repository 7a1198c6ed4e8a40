// The ranks of a new communicator find each other, and exchange what they need to set it up.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <type_traits>
#include <vector>

#include "allfold/error.hpp"
#include "bootstrap/messages.hpp"
#include "bootstrap/rendezvous.hpp"
#include "bootstrap/shared_memory.hpp"
#include "util/bytes.hpp"
#include "util/clock.hpp"
#include "util/posix.hpp"
#include "util/standard_descriptors.hpp"

namespace allfold::bootstrap {

class Discovery;

/// Lives only during set-up. Every rank makes the same collective calls in the same order; each
/// throws if any rank fails, dies or misses the deadline.
class Bootstrap {
 public:
  static constexpr std::size_t max_record_bytes = 1024;

  /// Waits for all ranks. `settings` matter only if they may be on several hosts.
  Bootstrap(const Rendezvous& rendezvous, Seconds timeout, Watch watch,
            const Settings& settings = {});
  ~Bootstrap();

  [[nodiscard]] int size() const { return static_cast<int>(members_.size()); }
  [[nodiscard]] int rank() const { return rank_; }
  /// Each rank's number in the communicator. That differs from its rank only in `on_this_host`.
  [[nodiscard]] const std::vector<int>& members() const { return members_; }
  /// Each rank's `process_token()`.
  [[nodiscard]] const std::vector<std::uint64_t>& processes() const { return processes_; }
  /// A key for each rank, which is equal for the ranks of one host.
  [[nodiscard]] const std::vector<std::uint64_t>& hosts() const { return hosts_; }
  [[nodiscard]] bool spans_hosts() const;
  /// If the ranks span hosts: this one's address, as the server sees it.
  [[nodiscard]] const Address& address() const;
  /// Both are the same on all ranks, and new for every set-up. The id is secret, and the hash not.
  [[nodiscard]] const UniqueId& id() const;
  [[nodiscard]] std::uint64_t hash() const;

  template <class Record>
  std::vector<Record> all_gather(const Record& mine) {
    static_assert(std::is_trivially_copyable_v<Record> && sizeof(Record) <= max_record_bytes);
    return records_as<Record>(exchange(std::as_bytes(std::span{&mine, 1})));
  }

  /// The same without a list of its own: calls `visit(rank, record)` in the ranks' order. That must
  /// make no collective call.
  template <class Record, class Visit>
  void visit_all(const Record& mine, const Visit& visit) {
    static_assert(std::is_trivially_copyable_v<Record> && sizeof(Record) <= max_record_bytes);
    const auto records = exchange(std::as_bytes(std::span{&mine, 1}));
    for (int rank = 0; rank < size(); ++rank) visit(rank, record_as<Record>(records, rank));
  }

  /// For lists whose lengths may differ, up to 16 KiB each.
  template <class Item>
  std::vector<std::vector<Item>> all_gather_lists(const std::vector<Item>& mine) {
    std::vector<std::vector<Item>> all;
    for (const std::span<const std::byte> record : exchange(std::as_bytes(std::span{mine})))
      all.push_back(ByteReader(record).get_rest<std::vector<Item>>(record.size()));
    return all;
  }

  void barrier() { exchange({}); }
  /// The last barrier. A rank that leaves after it is not lost, and the id can be used again.
  void finish();

  /// Collective. Calls `steps` with a bootstrap of this host's ranks alone, numbered from 0, which
  /// can share memory and descriptors. If there is only one host, that is this bootstrap.
  void on_this_host(const std::function<void(Bootstrap& host)>& steps);

  /// On one host. Offers `fd` (or nothing, with -1) to the ranks of other processes, and calls
  /// `take` with what each of them offered.
  void share_descriptors(int fd, const std::function<void(int rank, Descriptor)>& take);

  /// On one host. Zeroed memory that all ranks map; pages cost nothing until touched. The ranks of
  /// one process get the same object.
  std::shared_ptr<SharedMemory> share_memory(const char* name, std::size_t bytes,
                                             SharedMemory::File use = SharedMemory::File::closed);

  /// For other waits during set-up: throws once this rank has to give up. It is not collective.
  void check();
  /// Tells the other ranks why this one gives up.
  void fail(const Error& error) noexcept;
  /// Runs steps of set-up. If they throw, it calls `fail` and throws too.
  void run(const std::function<void()>& steps);

 private:
  std::vector<std::span<const std::byte>> exchange(std::span<const std::byte> mine);
  Descriptor pass_descriptor(int from, int fd);

  /// Any round may bring a descriptor.
  StandardDescriptorGuard guard_;
  int rank_;
  Seconds timeout_;
  std::unique_ptr<Discovery> discovery_;
  std::vector<int> members_;
  std::vector<std::uint64_t> processes_;
  std::vector<std::uint64_t> hosts_;
};

/// Collective. The address that the other ranks are to use for this one. This process listens on
/// `port`. It waits for an interface that is not yet running, and throws InvalidArgumentError if
/// the settings leave it no way to other hosts.
Address choose_address(Bootstrap& bootstrap, std::uint16_t port, const Settings& settings);

}  // namespace allfold::bootstrap
