#pragma once

#include "bootstrap/launcher.hpp"
#include "bootstrap/rendezvous.hpp"
#include "core/settings.hpp"

namespace allfold::bootstrap {

/// Opens a meeting for `id` in this process, and returns the id with the way to it. `head` is what
/// a launcher calls one of its hosts, or empty.
UniqueId publish(const UniqueId& id, const Settings& settings, const std::string& head);

struct HostAndPort {
  std::string host;
  /// 0 unless the user chose one.
  std::uint16_t port;
};
/// From "name", "name:port", "::1" or "[::1]:port". An error shows it after `label`.
HostAndPort split_address(std::string text, std::string_view label);

/// The host at which the ranks of a launcher's job on several hosts meet.
struct HeadNode {
  std::vector<Address> addresses;
  /// 0 unless the user chose one.
  std::uint16_t port;
  /// Whether it is this rank's host.
  bool is_here;
  /// Whether this rank brings the others together.
  bool serves;
};
HostAndPort head_of(const LaunchedJob& job, const Settings& settings);
/// `addresses` are those of `head_of`. Throws InvalidArgumentError if the ranks cannot meet there.
HeadNode find_head(const LaunchedJob& job, const Settings& settings,
                   std::vector<Address> addresses);
Rendezvous place_at(const HeadNode& head, const UniqueId& id, const Launch& launch);

}  // namespace allfold::bootstrap
