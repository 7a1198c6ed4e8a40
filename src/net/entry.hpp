// Communicators that span hosts, as the API sees them.
#pragma once

#include <functional>
#include <memory>
#include <span>

#include "base/backend.hpp"
#include "base/completion.hpp"
#include "base/stager.hpp"
#include "control/election.hpp"
#include "control/launcher.hpp"
#include "control/shrink.hpp"
#include "net/guest.hpp"

namespace allfold::net {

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
struct Head {
  std::vector<Address> addresses;
  /// 0 unless the user chose one.
  std::uint16_t port;
  /// Whether it is this rank's host.
  bool is_here;
  /// Whether this rank brings the others together.
  bool serves;
};
HostAndPort head_of(const control::Job& job, const Settings& settings);
/// `addresses` are those of `head_of`. Throws InvalidArgumentError if the ranks cannot meet there.
Head find_head(const control::Job& job, const Settings& settings, std::vector<Address> addresses);
control::Place place_at(const Head& head, const UniqueId& id, const Launch& launch);

/// Collective. `session` is a replica, and outlives the result.
std::unique_ptr<Backend> make_backend(Guest& guest, control::Session& session,
                                      const Options& options, const Settings& settings,
                                      std::unique_ptr<Stager> stager);

// These take back ends from `make_backend`.

/// As the CPU's. `run_group` also advances the calls of ranks on GPUs, and only it may.
void run_group(std::span<const Submission> calls);
std::shared_ptr<Completion> start_group(std::span<const Submission> calls);
/// Throws UsageError if no call can be made on the stream now.
void check_stream(Backend& backend, Stream stream);

/// As `control::split` and `control::shrink`.
void split(Backend& parent, std::uint64_t call, int color, int key,
           const std::function<void()>& watch, const control::SetUp& set_up);
void shrink(Backend& parent, const control::ShrinkRequest& request);

}  // namespace allfold::net
