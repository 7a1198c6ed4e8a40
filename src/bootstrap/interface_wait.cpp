#include "bootstrap/interface_wait.hpp"

#include <ifaddrs.h>
#include <net/if.h>
#include <net/if_arp.h>
#include <netpacket/packet.h>

#include <algorithm>
#include <memory>

#include "allfold/error.hpp"
#include "bootstrap/devices.hpp"
#include "util/back_off.hpp"
#include "util/process.hpp"
#include "util/standard_descriptors.hpp"
#include "util/text.hpp"

namespace allfold::bootstrap {
namespace {

/// An interface that has no address to use, whether or not it has one at all.
struct IdleInterface {
  std::string name;
  /// Such as "is down".
  const char* state;
  bool is_loopback;
  /// Whether it is Ethernet or InfiniBand, unlike the tunnels that every namespace may have.
  bool is_nic;
};

/// Those that are nearest to running come first. `all` is what `interfaces` returns.
std::vector<IdleInterface> idle_interfaces(const std::vector<Interface>& all) {
  const StandardDescriptorGuard guard;
  ifaddrs* list = nullptr;
  if (getifaddrs(&list) != 0) return {};
  const std::unique_ptr<ifaddrs, decltype(&freeifaddrs)> owner(list, freeifaddrs);
  std::vector<IdleInterface> idle;
  std::vector<IdleInterface> down;
  for (const ifaddrs* entry = list; entry != nullptr; entry = entry->ifa_next) {
    // Each interface has one entry for its link. A member of a bond never gets an address.
    const auto* link = reinterpret_cast<const sockaddr_ll*>(entry->ifa_addr);
    const unsigned flags = entry->ifa_flags;
    if ((link != nullptr && link->sll_family != AF_PACKET) || (flags & IFF_SLAVE) != 0) continue;
    bool has_address = false;
    bool is_running = false;
    for (const Interface& each : all) {
      has_address |= device_of(each) == entry->ifa_name;
      is_running |= device_of(each) == entry->ifa_name && each.is_running;
    }
    if (is_running) continue;
    const char* state = has_address ? "has only a tentative IPv6 address" : "has no address";
    if ((flags & IFF_RUNNING) == 0) state = (flags & IFF_UP) != 0 ? "has no carrier" : "is down";
    const bool is_nic = link != nullptr &&
                        (link->sll_hatype == ARPHRD_ETHER || link->sll_hatype == ARPHRD_INFINIBAND);
    ((flags & IFF_UP) != 0 ? idle : down)
        .push_back({entry->ifa_name, state, (flags & IFF_LOOPBACK) != 0, is_nic});
  }
  idle.insert(idle.end(), down.begin(), down.end());
  return idle;
}

bool leads_to_other_hosts(const Interface& interface) {
  return interface.is_running && !is_loopback(interface.address);
}

std::string state_of(const IdleInterface& interface) {
  return concat("the interface ", interface.name, " ", interface.state);
}

/// Why the settings allow no running interface, as long as that may change. Otherwise it is empty.
std::string awaited_interface(const Settings& settings, bool needs_other_hosts, bool may_appear) {
  const std::vector<Interface> all = interfaces();
  AllowedInterfaces allowed;
  try {
    allowed = allowed_interfaces(settings, all);
  } catch (const InvalidArgumentError& error) {
    allowed.problem = error.what();
  }
  const auto will_do = [&](const Interface& each) {
    return needs_other_hosts ? leads_to_other_hosts(each) : each.is_running;
  };
  if (allowed.problem.empty() && std::ranges::any_of(allowed.interfaces, will_do)) return {};
  for (const IdleInterface& each : idle_interfaces(all)) {
    if (each.is_loopback && needs_other_hosts) continue;
    if (is_named_by(settings, each.name)
            .value_or(each.is_nic && std::ranges::none_of(all, leads_to_other_hosts)))
      return state_of(each);
  }
  return may_appear ? allowed.problem : "";
}

}  // namespace

void InterfaceWait::set_obstacle(const std::string& state) {
  obstacle_ = state.empty() ? "" : "; " + state;
  // Any shorter wait may still be for an interface that does not exist.
  if (!state.empty() && Clock::now() - start_ > time_to_appear + Seconds{1})
    log_once(LogLevel::warn, "set-up is waiting" + obstacle_);
}

bool InterfaceWait::is_pending(bool needs_other_hosts) {
  const Clock::time_point now = Clock::now();
  if (now < next_look_) return !obstacle_.empty();
  next_look_ = now + std::chrono::milliseconds{50};
  const bool was_pending = !obstacle_.empty();
  try {
    set_obstacle(awaited_interface(settings_, needs_other_hosts, now - start_ < time_to_appear));
    if (was_pending && awaited_interface(settings_, needs_other_hosts, true).empty())
      excused_until_ = deadline_after(settings_.heartbeat);
  } catch (const ResourceError&) {
    // A sandbox may hide the interfaces.
    obstacle_.clear();
  }
  return !obstacle_.empty();
}

bool InterfaceWait::excuses_failure(bool needs_other_hosts) {
  return is_pending(needs_other_hosts) || Clock::now() < excused_until_;
}

void InterfaceWait::poll(const std::function<bool()>& is_pending,
                         const std::function<void()>& check) {
  try {
    poll_until(
        BackOff::every(inspection_period), [&] { return !is_pending(); },
        [&](Clock::time_point) { check(); });
  } catch (const TimeoutError& error) {
    throw TimeoutError(error.what() + obstacle_, error.ranks(), error.call());
  }
}

void InterfaceWait::wait(bool needs_other_hosts, const std::function<void()>& check) {
  poll([&] { return is_pending(needs_other_hosts); }, check);
}

void InterfaceWait::wait(bool needs_other_hosts) {
  wait(needs_other_hosts, [&] {
    check_interrupt();
    if (Clock::now() - start_ >= settings_.timeout)
      throw TimeoutError(concat("set-up did not end within ", settings_.timeout.count(), " s"));
  });
}

void InterfaceWait::wait_for(const Address& address, const std::function<void()>& check) {
  const auto is_idle = [&] {
    const std::vector<Interface> all = interfaces();
    const auto own = std::ranges::find(all, address, &Interface::address);
    if (own == all.end() || own->is_running) return false;
    const std::vector<IdleInterface> idle = idle_interfaces({*own});
    const auto found = std::ranges::find(idle, device_of(*own), &IdleInterface::name);
    if (found != idle.end()) set_obstacle(state_of(*found));
    return found != idle.end();
  };
  poll(is_idle, check);
}

}  // namespace allfold::bootstrap
