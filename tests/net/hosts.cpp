#include "net/hosts.hpp"

namespace allfold::test {

Communicator AcrossHosts::join(const Layout& layout, int rank, const UniqueId& id,
                               const Options& options) {
  const ScopedVariable host("ALLFOLD_HOST_ID", layout.substr(rank, 1));
  return {static_cast<int>(layout.size()), rank, id, options};
}

std::vector<Child> AcrossHosts::start_on_hosts(const Layout& layout, const RankBody& body,
                                               const Options& options, int maker) {
  struct Notice {
    UniqueId id;
    std::atomic<bool> posted;
  };
  const auto notice = shared<Notice>();
  std::vector<Child> children;
  children.reserve(layout.size());
  for (int rank = 0; rank < std::ssize(layout); ++rank) {
    children.emplace_back([&] {
      SCOPED_TRACE("rank " + std::to_string(rank) + " of " + layout);
      if (rank == maker) {
        notice->id = UniqueId::generate();
        notice->posted = true;
      }
      wait_until([&] { return notice->posted.load(); });
      Communicator comm = join(layout, rank, notice->id, options);
      body(comm);
    });
  }
  return children;
}

void AcrossHosts::on_hosts(const Layout& layout, const RankBody& body, const Options& options) {
  if (can_fork) {
    std::vector<Child> children = start_on_hosts(layout, body, options);
    return join_all(children);
  }
  const UniqueId id = UniqueId::generate();
  std::vector<Communicator> comms;
  comms.reserve(layout.size());
  group([&] {
    for (int rank = 0; rank < std::ssize(layout); ++rank)
      comms.push_back(join(layout, rank, id, options));
  });
  in_parallel(static_cast<int>(layout.size()), [&](int rank) {
    Communicator comm = std::move(comms[rank]);
    body(comm);
  });
}

}  // namespace allfold::test
