#include "bootstrap/devices.hpp"

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <filesystem>
#include <sstream>

#include "allfold/error.hpp"
#include "allfold/stand_in.hpp"
#include "util/standard_descriptors.hpp"
#include "util/text.hpp"

namespace allfold {
namespace {

std::atomic<bool> stands_in_for_nccl{false};
std::atomic<bool> stands_in_for_gloo{false};

}  // namespace

void stand_in_for(Library library) noexcept {
  (library == Library::nccl ? stands_in_for_nccl : stands_in_for_gloo).store(true);
}

}  // namespace allfold

namespace allfold::bootstrap {
namespace {

/// A list in NCCL's syntax. Its entries are prefixes, or whole names after `=`, and after `^` they
/// exclude. A sign before the first entry holds for all, and one before another for that alone.
class NameFilter {
 public:
  NameFilter(std::string list, bool exact) {
    std::ranges::replace(list, ',', ' ');
    std::istringstream stream(list);
    Pattern usual{.exact = exact};
    for (std::string word; stream >> word;) {
      const std::string signs = word.substr(0, word.find_first_not_of("^="));
      Pattern pattern = usual;
      pattern.excludes |= signs.find('^') != signs.npos;
      pattern.exact |= signs.find('=') != signs.npos;
      if (patterns_.empty()) usual = pattern;
      // An RDMA device may be followed by a port, a rail and a plane.
      std::istringstream fields(word.substr(signs.size()));
      std::getline(fields, pattern.name, ':');
      std::getline(fields, pattern.port, ':');
      if (!pattern.name.empty()) patterns_.push_back(std::move(pattern));
    }
  }

  /// Lower for a name that the list prefers; nothing for one that it does not allow.
  [[nodiscard]] std::optional<int> order_of(const std::string& name,
                                            const std::string& port = {}) const {
    const std::string own = normalised(name.substr(0, name.find(':')));
    std::optional<int> order;
    for (int index = 0; index < std::ssize(patterns_); ++index) {
      const Pattern& pattern = patterns_[index];
      if (pattern.exact ? own != pattern.name : !own.starts_with(pattern.name)) continue;
      if (!pattern.port.empty() && !port.empty() && pattern.port != port) continue;
      if (pattern.excludes) return std::nullopt;
      if (!order) order = 2 * index + (own == pattern.name ? 0 : 1);
    }
    return std::ranges::all_of(patterns_, &Pattern::excludes) ? 0 : order;
  }

 private:
  struct Pattern {
    std::string name{};
    std::string port{};
    bool excludes = false;
    bool exact = false;
  };

  std::vector<Pattern> patterns_;
};

std::vector<Interface> filtered(std::vector<Interface> interfaces, const NameFilter& filter) {
  std::erase_if(interfaces, [&](const Interface& each) { return !filter.order_of(each.name); });
  std::ranges::stable_sort(interfaces, {}, [&](const Interface& each) {
    return std::tuple{is_loopback(each.address), !each.is_running, filter.order_of(each.name)};
  });
  return interfaces;
}

std::vector<Interface> of_family(std::vector<Interface> interfaces, AddressFamily family) {
  std::erase_if(interfaces, [&](const Interface& each) {
    return family == (is_ipv4(each.address) ? AddressFamily::ipv6 : AddressFamily::ipv4);
  });
  return interfaces;
}

std::string format_family(AddressFamily family) {
  if (family == AddressFamily::any) return {};
  return concat("NCCL_SOCKET_FAMILY=", family == AddressFamily::ipv4 ? "AF_INET" : "AF_INET6");
}

std::string none_among(const std::vector<Interface>& all, const std::string& variables) {
  std::string others;
  for (const Interface& each : all)
    others += concat(others.empty() ? "; there are " : ", ", each.name, " (",
                     format_address(each.address), ")");
  return concat(variables, " leaves no interface with an address", others);
}

bool leads_out(const std::vector<Interface>& some) {
  return !some.empty() && !is_loopback(some.front().address);
}

/// What one library's variable leaves.
struct InterfaceChoice {
  std::string variable;
  std::vector<Interface> interfaces;
  /// Whether each library under whose name Allfold is used would obey it.
  bool binds;
};

/// For the variables that are set, the one that counts most first.
std::vector<InterfaceChoice> choices_among(const std::vector<Interface>& usable,
                                           const Settings& settings, const std::string& family,
                                           StandIns names) {
  std::vector<InterfaceChoice> choices;
  for (const auto& [name, list, exact, binds] :
       {std::tuple{"NCCL_SOCKET_IFNAME=", settings.nccl_socket_ifname, false, !names.gloo},
        {"GLOO_SOCKET_IFNAME=", settings.gloo_socket_ifname, true, !names.nccl}}) {
    if (list.empty()) continue;
    choices.push_back({concat(name, list, family.empty() ? "" : " with ", family),
                       filtered(usable, {list, exact}), binds});
  }
  if (choices.size() < 2) return choices;
  if (names.gloo && !names.nccl) std::swap(choices[0], choices[1]);
  // Under both names, a limit holds if both libraries have it.
  if (names.gloo && names.nccl && !leads_out(choices[0].interfaces) &&
      !leads_out(choices[1].interfaces))
    choices[0].binds = choices[1].binds = true;
  return choices;
}

AllowedInterfaces obeying(const std::vector<InterfaceChoice>& choices,
                          const std::vector<Interface>& all) {
  for (const InterfaceChoice& choice : choices) {
    if (leads_out(choice.interfaces)) return {choice.interfaces, choice.variable, {}};
  }
  std::string tried;
  for (const InterfaceChoice& choice : choices) {
    if (!choice.binds) continue;
    if (!choice.interfaces.empty()) return {choice.interfaces, choice.variable, {}};
    tried += concat(tried.empty() ? "" : ", like ", choice.variable, tried.empty() ? "" : ",");
  }
  return {all, {}, none_among(all, tried)};
}

}  // namespace

StandIns stand_ins() { return {stands_in_for_nccl.load(), stands_in_for_gloo.load()}; }

bool AllowedInterfaces::is_loopback_only() const {
  return !variable.empty() && is_loopback(interfaces.front().address);
}

AllowedInterfaces allowed_interfaces(const Settings& settings, const std::vector<Interface>& all,
                                     StandIns names) {
  if (!settings.interface.empty()) {
    const std::string variable = "ALLFOLD_INTERFACE=" + settings.interface;
    const std::vector<Interface> named = filtered(all, {settings.interface, true});
    if (named.empty()) throw InvalidArgumentError(none_among(all, variable));
    const std::vector<Interface> preferred = of_family(named, settings.family);
    return {preferred.empty() ? named : preferred, variable, {}};
  }
  const AddressFamily wanted = names.gloo ? AddressFamily::any : settings.family;
  std::vector<Interface> usable = of_family(all, wanted);
  const std::string family = format_family(wanted);
  const std::vector<InterfaceChoice> choices = choices_among(usable, settings, family, names);
  if (std::ranges::any_of(choices, &InterfaceChoice::binds)) return obeying(choices, all);
  // Loopback has both families, but nobody sets the variable in order to be left with that.
  if (!leads_out(usable)) return {all, {}, leads_out(all) ? none_among(all, family) : ""};
  const auto preferred = std::ranges::find_if(choices, leads_out, &InterfaceChoice::interfaces);
  if (preferred != choices.end()) {
    std::stable_partition(usable.begin(), usable.end(), [&](const Interface& each) {
      return !is_loopback(each.address) && has_address(preferred->interfaces, each.address);
    });
  }
  const bool prefers_first = preferred != choices.end() || is_infiniband(usable.front());
  return {std::move(usable), family, {}, prefers_first};
}

std::optional<bool> is_named_by(const Settings& settings, const std::string& interface) {
  if (!settings.interface.empty())
    return NameFilter(settings.interface, true).order_of(interface).has_value();
  std::optional<bool> is_named;
  for (const InterfaceChoice& choice :
       choices_among({{interface, loopback}}, settings, {}, stand_ins())) {
    if (choice.binds) is_named = is_named.value_or(false) || !choice.interfaces.empty();
  }
  return is_named;
}

bool is_loopback_only(const Settings& settings) {
  const bool has_list = !settings.interface.empty() || !settings.nccl_socket_ifname.empty() ||
                        !settings.gloo_socket_ifname.empty();
  return has_list && allowed_interfaces(settings).is_loopback_only();
}

std::string device_of(const Interface& interface) {
  return interface.name.substr(0, interface.name.find(':'));
}

bool is_listed_in_sysfs(const std::string& device) {
  return access(concat("/sys/class/net/", device).c_str(), F_OK) == 0;
}

std::optional<Address> ucx_address_on(const Interface& interface,
                                      const std::vector<Interface>& all) {
  const std::string device = device_of(interface);
  std::optional<Address> first;
  for (const Interface& each : all) {
    if (each.name != device || is_ipv4(each.address) != is_ipv4(interface.address)) continue;
    // The kernel lists 127.0.0.1 before any routed address of lo, and `all` lists it last.
    if (!first || (is_loopback(each.address) && is_ipv4(each.address) && !is_loopback(*first)))
      first = each.address;
  }
  return first;
}

std::vector<std::string> allowed_rdma_devices(const Settings& settings, const std::string& folder) {
  namespace fs = std::filesystem;
  const std::string& ucx_list = settings.ucx_net_devices;
  if (settings.rdma_disabled && ucx_list.empty()) return {};
  const StandardDescriptorGuard guard;
  const NameFilter filter = ucx_list.empty() ? NameFilter(settings.nccl_ib_hca, false)
                                             : NameFilter(ucx_list == "all" ? "" : ucx_list, true);
  std::vector<std::string> allowed;
  std::string others;
  std::error_code ignored;
  for (const auto& device : fs::directory_iterator(folder, ignored)) {
    const std::string name = device.path().filename();
    for (const auto& entry : fs::directory_iterator(device.path() / "ports", ignored)) {
      const std::string port = entry.path().filename();
      if (filter.order_of(name, port)) {
        allowed.push_back(concat(name, ":", port));
      } else {
        others += concat(others.empty() ? "" : ", ", name, ":", port);
      }
    }
  }
  if (allowed.empty() && !others.empty() && ucx_list.empty()) {
    log_once(LogLevel::warn,
             concat("NCCL_IB_HCA=", settings.nccl_ib_hca,
                    " leaves no RDMA device, so data travels over TCP; there are ", others));
  }
  std::ranges::sort(allowed);
  return allowed;
}

}  // namespace allfold::bootstrap
