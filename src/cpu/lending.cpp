#include "cpu/lending.hpp"

#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <functional>
#include <map>
#include <thread>

#include "util/process.hpp"
#include "util/standard_descriptors.hpp"
#include "util/text.hpp"

namespace allfold::cpu {

/// An arena as its borrowers see it. A process has one view of each, for all its communicators.
class ArenaView {
 public:
  static std::shared_ptr<ArenaView> of(Descriptor file) {
    struct Known {
      std::mutex mutex;
      std::map<ino_t, std::weak_ptr<ArenaView>> views;
    };
    struct stat facts {};
    if (!file || fstat(file.get(), &facts) != 0) throw_system_error("open a rank's memory");
    auto& known = per_process<Known>();
    const std::lock_guard lock(known.mutex);
    std::erase_if(known.views, [](const auto& entry) { return entry.second.expired(); });
    std::shared_ptr<ArenaView> view = known.views[facts.st_ino].lock();
    if (!view) known.views[facts.st_ino] = view = std::make_shared<ArenaView>(std::move(file));
    return view;
  }

  explicit ArenaView(Descriptor file) : file_(std::move(file)) {}

  /// All of the file as it is now.
  std::shared_ptr<const Mapping> map() {
    const std::lock_guard lock(mutex_);
    const std::uint64_t bytes = file_size(file_.get());
    if (bytes > mapping_->size())
      mapping_ = std::make_shared<Mapping>(file_.get(), 0, bytes, Mapping::Access::read);
    return mapping_;
  }

 private:
  Descriptor file_;
  std::mutex mutex_;
  std::shared_ptr<const Mapping> mapping_ = std::make_shared<Mapping>();
};

namespace {

/// Marks a loan that is an offset in the lender's arena. Any other is an address.
constexpr Loan in_arena = Loan{1} << 63U;
/// Marks an address that is to be fetched.
constexpr Loan through_kernel = Loan{1} << 62U;

bool covers(const Mapping& mapping, std::uint64_t start, std::size_t offset, std::size_t bytes) {
  const std::size_t size = mapping.size();
  return start <= size && offset <= size - start && bytes <= size - start - offset;
}

Fetching::Policy fetching_policy(const plan::CpuTopology& topology) {
  if (!plan::may_fetch_on_host(topology)) return Fetching::Policy::never;
  return topology.forced.protocol == Protocol::direct ? Fetching::Policy::forced
                                                      : Fetching::Policy::unless_filtered;
}

}  // namespace

std::atomic<std::uint32_t>& Lending::begin_reading(const Call& call) const {
  auto& flag = scratch_.whereabouts(team_.rank()).reading;
  // Pairs with wait_for_readers: either the lender sees this flag, or this rank sees the failure.
  flag.store(1);
  try {
    check_lenders(call);
  } catch (...) {
    flag.store(0);
    throw;
  }
  return flag;
}

void Lending::fail_if_lender_failed(const Call& call) const {
  team_.throw_if_failed();
  if (call.kind != CallKind::recv) {
    const std::vector<int> lost = team_.lost_ranks();
    // Otherwise the failure is this rank's own, and is being recorded.
    if (!lost.empty()) team_.fail_for(lost, call);
  } else if (team_.has_failed(call.peer)) {
    team_.fail_for({call.peer}, call);
  }
}

Lending::Lending(bootstrap::Bootstrap& bootstrap, const health::Team& team, const Scratch& scratch,
                 const plan::CpuTopology& topology)
    : team_(team),
      scratch_(scratch),
      one_process_(std::ranges::count(bootstrap.processes(), process_token()) == team.size()),
      fetching_(bootstrap, team,
                one_process_ ? Fetching::Policy::never : fetching_policy(topology)),
      peers_(team.size()) {
  if (one_process_) return;
  arena_ = Arena::of_this_process();
  if (std::ranges::count(bootstrap.processes(), process_token()) > 1) {
    const StandardDescriptorGuard guard;
    const auto own = ArenaView::of(Descriptor{fcntl(arena_->fd(), F_DUPFD_CLOEXEC, 0)});
    for (Peer& peer : peers_) peer.arena = own;
  }
  bootstrap.share_descriptors(arena_->fd(), [&](int rank, Descriptor file) {
    peers_[rank].arena = ArenaView::of(std::move(file));
  });
}

Loan Lending::make_loan(const void* data, std::size_t bytes, bool within_process) const {
  if (bytes == 0) return 0;
  if (within_process) return reinterpret_cast<Loan>(data);
  const auto offset = arena_->offset_of(data, bytes);
  return offset ? in_arena | *offset : 0;
}

Loan Lending::lend_through_kernel(const void* data, std::size_t bytes) const {
  const auto address = reinterpret_cast<Loan>(data);
  const bool can_lend = bytes > 0 && address < through_kernel && fetching_.can_offer();
  return can_lend ? through_kernel | address : 0;
}

bool Lending::is_through_kernel(Loan loan) { return (loan & through_kernel) != 0; }

bool Lending::copy(int lender, Loan loan, std::size_t offset, std::size_t bytes, std::byte* to,
                   const Copier& copier) {
  if (is_through_kernel(loan)) {
    loan ^= through_kernel;
    if (!team_.same_process(lender)) return fetching_.fetch(lender, loan + offset, to, bytes);
  }
  const std::byte* from = borrow(lender, loan, offset, bytes);
  // Within one process, a rank may be sent the very bytes that it receives into.
  if (std::less<>{}(from, to + bytes) && std::less<>{}(to, from + bytes)) {
    std::memmove(to, from, bytes);
  } else {
    copier.deliver(to, from, bytes);
  }
  return true;
}

const std::byte* Lending::borrow(int lender, Loan loan, std::size_t offset, std::size_t bytes) {
  if ((loan & in_arena) == 0 && team_.same_process(lender))
    return reinterpret_cast<const std::byte*>(loan) + offset;
  auto& [arena, mapping] = peers_[lender];
  const std::uint64_t start = loan ^ in_arena;
  if (mapping && covers(*mapping, start, offset, bytes)) return mapping->data() + start + offset;
  if (arena) mapping = arena->map();
  if (mapping && covers(*mapping, start, offset, bytes)) return mapping->data() + start + offset;
  throw MismatchError(concat("rank ", lender, " lent memory that it does not have"), {lender});
}

void Lending::wait_for_readers() const {
  for (int rank = 0; rank < team_.size(); ++rank) {
    if (!team_.same_process(rank)) continue;
    while (scratch_.whereabouts(rank).reading.load() != 0) std::this_thread::yield();
  }
}

}  // namespace allfold::cpu
