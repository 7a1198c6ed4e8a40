// Ranks on make-believe hosts: they have host ids, and UCX runs over the loopback interface.
#pragma once

#include <string>
#include <vector>

#include "support/ranks.hpp"

namespace allfold::test {

/// For each rank, a letter that names its host.
using Layout = std::string;

class AcrossHosts : public testing::Test {
 protected:
  /// ThreadSanitizer lets no forked child of a process with threads start one.
  static constexpr bool can_fork =
#ifdef __SANITIZE_THREAD__
      false;
#else
      true;
#endif

  /// Ranks are processes where they can be, and otherwise threads.
  static void on_hosts(const Layout& layout, const RankBody& body, const Options& options = cpu());
  /// The process of rank `maker` makes the id.
  static std::vector<Child> start_on_hosts(const Layout& layout, const RankBody& body,
                                           const Options& options = cpu(), int maker = 0);

  static Communicator join(const Layout& layout, int rank, const UniqueId& id,
                           const Options& options = cpu());

 private:
  ScopedVariable interface_{"ALLFOLD_INTERFACE", "lo"};
};

/// Tests that need real processes, and that ThreadSanitizer therefore leaves out.
class ProcessesAcrossHosts : public AcrossHosts {};

}  // namespace allfold::test
