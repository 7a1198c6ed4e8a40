// The ranks of a communicator agree on RDMA or TCP. They take RDMA only if it passes a self-test on
// every one of them.
#include <algorithm>
#include <cstdlib>
#include <mutex>
#include <set>
#include <sstream>

#include "bootstrap/devices.hpp"
#include "bootstrap/identity.hpp"
#include "bootstrap/rdma_devices.hpp"
#include "transport/self_test.hpp"
#include "transport/ucx_transport.hpp"
#include "util/math.hpp"
#include "util/process.hpp"
#include "util/text.hpp"

namespace allfold::transport {
namespace {

std::string with_commas(const std::vector<std::string>& names) {
  std::string list;
  for (const std::string& name : names) list += concat(list.empty() ? "" : ",", name);
  return list;
}

/// UCX_NET_DEVICES without its RDMA devices, whose names have a port.
std::string interfaces_named_by_user() {
  const char* variable = std::getenv("UCX_NET_DEVICES");
  if (variable == nullptr || *variable == '^') return variable == nullptr ? "" : variable;
  std::vector<std::string> names;
  std::istringstream stream(variable);
  for (std::string name; std::getline(stream, name, ',');) {
    if (name.find(':') == name.npos) names.push_back(name);
  }
  return with_commas(names);
}

/// Throws ResourceError if UCX cannot listen at `address`.
UcxDevices tcp_devices_of(const bootstrap::Address& address, bool any_ipv4) {
  const std::vector<bootstrap::Interface> all = bootstrap::interfaces();
  const auto found = std::ranges::find(all, address, &bootstrap::Interface::address);
  if (found == all.end())
    throw ResourceError(
        concat("no interface of this host has the address ", bootstrap::format_address(address)));
  if (std::string names = interfaces_named_by_user(); !names.empty())
    return {.names = std::move(names), .prefers_ipv6 = !any_ipv4};
  // `choose_address` returns another address than UCX's only if that one cannot be reached.
  const std::optional<bootstrap::Address> used = bootstrap::ucx_address_on(*found, all);
  if (used == address || bootstrap::is_loopback(address))
    return {.names = bootstrap::device_of(*found), .prefers_ipv6 = !any_ipv4};
  throw ResourceError(
      concat("the other hosts reach this one at ", bootstrap::format_address(address), " (",
             found->name, "), but UCX listens only at the first address of an interface",
             used ? concat(", and they cannot reach ", bootstrap::format_address(*used))
                  : " that is not an alias",
             "; make ", bootstrap::format_address(address),
             " the first address of an interface other than lo, or add routes to one"));
}

std::unique_ptr<UcxTransport> open_transport(const Ucx& ucx, const bootstrap::Bootstrap& bootstrap,
                                             const UcxDevices& devices,
                                             std::shared_ptr<UcxSharedWorker> worker) {
  return std::make_unique<UcxTransport>(ucx, devices, std::move(worker), bootstrap.rank(),
                                        bootstrap.size(),
                                        bootstrap::prove(bootstrap.id(), "token", 0)[0]);
}

/// What a rank tells the others before any of them opens a device.
struct RdmaOffer {
  /// Equal for the ranks of a host that have the same nearest devices; 0 for a CPU's rank.
  std::uint64_t nearest;
  /// Whether it has devices that the settings allow, whether or not they work.
  bool has_devices;
  bool has_other_devices_than_nearest;
  bool has_failed_before;
  bool keeps_protocols;
  bool wants_gpu_memory;
};

/// What this process remembers of each set of hosts, so that it waits and warns only once.
struct RdmaHistory {
  std::set<std::uint64_t> failed;
  std::set<std::uint64_t> warned_of;
};

class RdmaSetUp {
 public:
  RdmaSetUp(const Ucx& ucx, bootstrap::Bootstrap& bootstrap, const Settings& settings,
            const std::string& gpu_bus_id)
      : ucx_(ucx),
        bootstrap_(bootstrap),
        time_for_links_(std::max(time_for_self_test, settings.heartbeat)) {
    for (const std::uint64_t host : std::set(bootstrap.hosts().begin(), bootstrap.hosts().end()))
      hosts_ = mix_into(hosts_, host);
    find_devices(settings);
    if (!gpu_bus_id.empty() && !usable_.empty()) {
      const bootstrap::NearestDevices nearest =
          bootstrap::nearest_rdma_devices(usable_, gpu_bus_id);
      nearest_ = nearest.devices;
      offer_.nearest = bootstrap.hosts()[bootstrap.rank()];
      for (const char letter : with_commas(nearest_))
        offer_.nearest = mix_into(offer_.nearest, letter);
      offer_.has_other_devices_than_nearest = usable_.size() > 1;
      offer_.wants_gpu_memory = nearest.path <= settings.gpu_direct_path && ucx.has_cuda_module();
    }
    offer_.keeps_protocols = keeps_rdma_protocols();
    const std::lock_guard lock(history().mutex);
    offer_.has_failed_before = history().value.failed.contains(hosts_);
  }

  /// Collective. Null on all ranks or on none.
  std::unique_ptr<UcxTransport> run() {
    offers_ = bootstrap_.all_gather(offer_);
    if (!any(&RdmaOffer::has_devices) || any(&RdmaOffer::has_failed_before)) return nullptr;
    if (!all_succeed(own_problem_)) return give_up();
    const std::string names = with_commas(own_share());
    std::unique_ptr<UcxTransport> transport = attempt({.names = names, .is_rdma = true});
    if (transport) {
      // UCX's CUDA module is loaded only now that it can be of use.
      const bool tries_gpu_memory = any(&RdmaOffer::wants_gpu_memory) &&
                                    std::ranges::all_of(offers_, &RdmaOffer::keeps_protocols);
      if (!tries_gpu_memory) return transport;
      if (auto direct =
              attempt({.names = names, .is_rdma = true, .reaches_gpus = offer_.wants_gpu_memory}))
        return direct;
      log_once(LogLevel::info, "GPU data passes through pinned memory: " + problem_);
      return transport;
    }
    // UCX may find pairs of devices that reach each other where the nearest ones do not.
    if (any(&RdmaOffer::has_other_devices_than_nearest))
      transport = attempt({.names = with_commas(usable_), .is_rdma = true});
    return transport ? std::move(transport) : give_up();
  }

 private:
  static Guarded<RdmaHistory>& history() { return per_process<Guarded<RdmaHistory>>(); }

  [[nodiscard]] bool any(bool RdmaOffer::*flag) const { return std::ranges::any_of(offers_, flag); }

  void find_devices(const Settings& settings) {
    own_problem_ = "it has no RDMA device that the settings allow";
    for (const std::string& device : bootstrap::allowed_rdma_devices(settings)) {
      std::string problem = bootstrap::rdma_device_problem(device);
      if (problem.empty()) usable_.push_back(device);
      if (!std::exchange(offer_.has_devices, true)) own_problem_ = std::move(problem);
    }
    if (!usable_.empty()) own_problem_ = bootstrap::locked_memory_problem();
  }

  [[nodiscard]] std::vector<std::string> own_share() const {
    if (nearest_.empty()) return usable_;
    const auto sharers = [&](std::size_t ranks) {
      return std::ranges::count(std::span{offers_}.first(ranks), offer_.nearest,
                                &RdmaOffer::nearest);
    };
    return bootstrap::share_of_devices(nearest_, sharers(bootstrap_.rank()),
                                       sharers(offers_.size()));
  }

  /// Collective. Keeps the first rank's problem, if any rank has one.
  bool all_succeed(std::string_view problem) {
    constexpr std::size_t longest = 512;
    problem = problem.substr(0, longest);
    const auto problems = bootstrap_.all_gather_lists(std::vector(problem.begin(), problem.end()));
    const auto first = std::ranges::find_if_not(problems, &std::vector<char>::empty);
    if (first == problems.end()) return true;
    problem_ = concat("on rank ", first - problems.begin(), ", ",
                      std::string_view{first->data(), first->size()});
    return false;
  }

  /// Collective. Null unless the transports of all ranks pass the self-test.
  std::unique_ptr<UcxTransport> attempt(const UcxDevices& devices) {
    const std::vector<int> partners = self_test_partners(bootstrap_.hosts(), bootstrap_.rank());
    std::unique_ptr<UcxTransport> transport;
    std::span<std::byte> memory;
    std::string problem;
    try {
      transport = open_transport(ucx_, bootstrap_, devices,
                                 std::make_shared<UcxSharedWorker>(ucx_, devices));
      memory = transport->allocate(2 * partners.size() * self_test_bytes);
    } catch (const ResourceError& error) {
      problem = error.what();
    }
    if (!all_succeed(problem)) return nullptr;
    has_run_self_test_ = true;
    transport->set_addresses(bootstrap_.all_gather_lists(transport->address()));
    problem = test_links(
        *transport, bootstrap_.rank(), partners, memory, [&] { bootstrap_.check(); },
        time_for_links_);
    if (!all_succeed(problem.empty() ? "" : concat(problem, " (", devices.names, ")")))
      return nullptr;
    log_once(LogLevel::info, concat("data travels over RDMA, on ", devices.names));
    return transport;
  }

  std::nullptr_t give_up() {
    const std::lock_guard lock(history().mutex);
    if (has_run_self_test_) history().value.failed.insert(hosts_);
    if (bootstrap_.rank() == 0 && history().value.warned_of.insert(hosts_).second) {
      log_once(LogLevel::warn, concat("data travels over TCP, as RDMA does not work: ", problem_,
                                      "; NCCL_IB_DISABLE=1 chooses TCP without this warning"));
    }
    return nullptr;
  }

  const Ucx& ucx_;
  bootstrap::Bootstrap& bootstrap_;
  Seconds time_for_links_;
  /// A key for the communicator's set of hosts.
  std::uint64_t hosts_ = 0;
  std::vector<std::string> usable_;
  /// Empty for a CPU's rank.
  std::vector<std::string> nearest_;
  std::string own_problem_;
  RdmaOffer offer_{};
  std::vector<RdmaOffer> offers_;
  /// Why the latest step failed, on whichever rank.
  std::string problem_;
  bool has_run_self_test_ = false;
};

}  // namespace

std::unique_ptr<NetworkTransport> make_network_transport(bootstrap::Bootstrap& bootstrap,
                                                         const bootstrap::Address& address,
                                                         bool any_ipv4, const Settings& settings,
                                                         const std::string& gpu_bus_id,
                                                         int connection) {
  const Ucx& ucx = load_ucx(settings);
  std::unique_ptr<UcxTransport> transport = RdmaSetUp(ucx, bootstrap, settings, gpu_bus_id).run();
  if (transport) return transport;
  const UcxDevices devices = tcp_devices_of(address, any_ipv4);
  // The ranks that a communicator has in one process run side by side, so each has its own worker.
  const auto earlier_ranks =
      std::ranges::count(std::span{bootstrap.processes()}.first(bootstrap.rank()), process_token());
  const std::string purpose = concat(gpu_bus_id, " ", connection, " ", earlier_ranks);
  transport = open_transport(ucx, bootstrap, devices, UcxSharedWorker::get(ucx, devices, purpose));
  transport->set_addresses(bootstrap.all_gather_lists(transport->address()));
  return transport;
}

}  // namespace allfold::transport
