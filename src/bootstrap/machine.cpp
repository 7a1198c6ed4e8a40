#include "bootstrap/machine.hpp"

#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <fstream>

#include "bootstrap/identity.hpp"
#include "util/standard_descriptors.hpp"
#include "util/text.hpp"

namespace allfold::bootstrap {
namespace {

/// A key's lowest bits say what it was made from.
constexpr std::uint64_t guessed = 1;
constexpr std::uint64_t certain = 2;

}  // namespace

std::uint64_t machine_key() {
  const StandardDescriptorGuard guard;
  std::string kernel;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> kernel;
  struct stat network {};
  const bool is_certain = stat("/proc/thread-self/ns/net", &network) == 0 && !kernel.empty();
  if (kernel.empty()) {
    std::array<char, 256> hostname{};
    gethostname(hostname.data(), hostname.size() - 1);
    kernel = hostname.data();
  }
  return keyed_hash({}, concat(kernel, " ", network.st_ino)) << 2U |
         (is_certain ? certain : guessed);
}

bool is_other_machine(std::uint64_t key) {
  if ((key & certain) == 0) return false;
  const std::uint64_t own = machine_key();
  return (own & certain) != 0 && own != key;
}

}  // namespace allfold::bootstrap
