// What a unique id gives its holders: an address at which to find each other, and a way to prove
// that they hold it. The proofs are keyed hashes of its secret, which never travels.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "allfold/unique_id.hpp"

namespace allfold::bootstrap {

using Digest = std::array<std::uint64_t, 2>;

/// IPv6, or IPv4 mapped into it. All zeroes is none.
using Address = std::array<std::uint8_t, 16>;

/// Names the running kernel. Empty if it cannot be read.
std::string boot_id();

/// Equal for processes in one network namespace of one running kernel, which share a loopback
/// interface and abstract Unix sockets. Never 0.
std::uint64_t machine_key();
/// Whether `key` is surely not this process's. Keys that were made without /proc prove nothing.
bool is_other_machine(std::uint64_t key);

/// Where an id's bootstrap server listens on TCP.
struct ServerAddress {
  /// The `machine_key` of the process that generated the id; 0 if the id was computed.
  std::uint64_t machine = 0;
  /// 0 for an id that is confined to one host.
  std::uint16_t port = 0;
  std::vector<Address> addresses{};
};

ServerAddress server_address_of(const UniqueId& id);
/// The id keeps as many of the first addresses as it has room for: at least 5, and some 40 that
/// each differ from the one before in one byte.
UniqueId with_server_address(const UniqueId& id, const ServerAddress& server);
/// Whether a process with this one's `machine_key` generated the id.
bool was_made_here(const UniqueId& id);

/// SipHash-2-4.
std::uint64_t keyed_hash(const Digest& key, std::string_view message);

/// Throws InvalidArgumentError unless the bytes came from this library.
void check_id(const UniqueId& id);

/// The name of the id's Unix socket, which is the same in every release.
std::string socket_name(const UniqueId& id);
/// A TCP port at which all holders of the id arrive. The kernel hands out none of these by itself.
std::uint16_t port_for(const UniqueId& id);

/// Only a holder of `id` can compute it.
Digest prove(const UniqueId& id, std::string_view role, std::uint64_t nonce);

/// An id that every holder of `parent` arrives at, and that reveals nothing about it. It is
/// confined to one host.
UniqueId derive_id(const UniqueId& parent, std::string_view purpose);

/// The id that follows from a job's name. On one host it admits this user's processes only.
UniqueId id_for_job(std::string_view job);
/// The same for a job on several hosts, where one user may have several numbers.
UniqueId id_for_wide_job(std::string_view job);
bool admits_own_user_only(const UniqueId& id);

/// The id that stands for an address as it was typed. No rank is set up with it: it only names a
/// job and its server, as a launcher's variables do.
UniqueId id_for_address(std::string_view address, const ServerAddress& server);
bool stands_for_address(const UniqueId& id);

}  // namespace allfold::bootstrap
