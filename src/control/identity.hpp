// What a unique id gives its holders: a place to meet, and a way to know each other. Both are
// keyed hashes of its secret, which never travels.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>

#include "allfold/unique_id.hpp"

namespace allfold::control {

using Digest = std::array<std::uint64_t, 2>;

/// SipHash-2-4.
std::uint64_t keyed_hash(const Digest& key, std::string_view message);

/// Throws InvalidArgumentError unless the bytes came from this library.
void check_id(const UniqueId& id);

/// The name of the socket at which the id's holders meet.
std::string meeting_place(const UniqueId& id);

/// Only a holder of `id` can compute it.
Digest prove(const UniqueId& id, std::string_view role, std::uint64_t nonce);

/// An id that every holder of `parent` arrives at, and that reveals nothing about it.
UniqueId derive_id(const UniqueId& parent, std::string_view purpose);

/// The id of a job whose launcher hands out no secret. It admits this user's processes only.
UniqueId id_for_job(std::string_view job);
bool admits_own_user_only(const UniqueId& id);

}  // namespace allfold::control
