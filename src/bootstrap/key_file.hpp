// The secret of a user's jobs across hosts, where neither the launcher nor a variable gives one.
#pragma once

#include <string>

namespace allfold::bootstrap {

/// Where messages say that it is.
inline constexpr const char* key_file_name = "~/.allfold/key";

/// The key in that file, which is made if there is none. Any number of processes may race to do so.
/// Throws ResourceError if it cannot be made or read, and InvalidArgumentError if it is no secret.
std::string read_key_file();

bool key_file_exists();

}  // namespace allfold::bootstrap
