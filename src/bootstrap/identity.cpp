#include "bootstrap/identity.hpp"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <fstream>

#include "allfold/error.hpp"
#include "util/process.hpp"
#include "util/standard_descriptors.hpp"
#include "util/text.hpp"

namespace allfold {
namespace bootstrap {
namespace {

/// A machine key's lowest bits say what it was made from.
constexpr std::uint64_t guessed = 1;
constexpr std::uint64_t certain = 2;

enum class IdKind : std::uint8_t { random, job, address };

struct IdLayout {
  /// The last byte changes with this layout, and with `protocol_version`.
  static constexpr std::array<char, 8> expected_magic{'a', 'l', 'l', 'f', 'o', 'l', 'd', 4};

  std::array<char, 8> magic = expected_magic;
  Digest secret{};
  std::uint64_t machine = 0;
  std::uint16_t port = 0;
  IdKind kind = IdKind::random;
  std::uint8_t address_count = 0;
  /// Each address is the one before with one run of bytes replaced. A byte that holds the run's
  /// start and its length less one, in four bits each, comes before the run.
  std::array<std::uint8_t, 92> addresses{};
};

/// What comes before the first address: 0.0.0.0.
constexpr Address address_base{0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xFF, 0xFF};

IdLayout layout_of(const UniqueId& id) { return std::bit_cast<IdLayout>(id); }

Digest digest(const Digest& key, std::string_view message) {
  return {keyed_hash(key, concat("0", message)), keyed_hash(key, concat("1", message))};
}

struct SipState {
  void stir(int rounds) {
    for (int i = 0; i < rounds; ++i) {
      a += b;
      c += d;
      b = std::rotl(b, 13) ^ a;
      d = std::rotl(d, 16) ^ c;
      a = std::rotl(a, 32) + d;
      c += b;
      b = std::rotl(b, 17) ^ c;
      d = std::rotl(d, 21) ^ a;
      c = std::rotl(c, 32);
    }
  }
  void absorb(std::string_view bytes, std::uint64_t word) {
    for (std::size_t i = 0; i < bytes.size(); ++i) {
      word |= std::uint64_t{static_cast<unsigned char>(bytes[i])} << (8 * i);
    }
    d ^= word;
    stir(2);
    a ^= word;
  }

  std::uint64_t a, b, c, d;
};

}  // namespace

std::uint64_t keyed_hash(const Digest& key, std::string_view message) {
  SipState state{key[0] ^ 0x736F'6D65'7073'6575, key[1] ^ 0x646F'7261'6E64'6F6D,
                 key[0] ^ 0x6C79'6765'6E65'7261, key[1] ^ 0x7465'6462'7974'6573};
  const std::uint64_t length = message.size();
  for (; message.size() >= 8; message.remove_prefix(8)) state.absorb(message.substr(0, 8), 0);
  state.absorb(message, length << 56U);
  state.c ^= 0xFFU;
  state.stir(4);
  return state.a ^ state.b ^ state.c ^ state.d;
}

std::string boot_id() {
  const StandardDescriptorGuard guard;
  std::string id;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> id;
  return id;
}

std::uint64_t machine_key() {
  std::string kernel = boot_id();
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

void check_id(const UniqueId& id) {
  const std::array magic = layout_of(id).magic;
  if (magic == IdLayout::expected_magic) return;
  if (std::equal(magic.begin(), magic.end() - 1, IdLayout::expected_magic.begin())) {
    throw InvalidArgumentError(
        "unique id was made by another release of Allfold; install the same one for every rank");
  }
  throw InvalidArgumentError(concat("unique id starts with ", to_hex(std::span{id.bytes}.first(8)),
                                    ", so Allfold did not make it; generate one on one rank and "
                                    "pass its 128 bytes to the others"));
}

std::string socket_name(const UniqueId& id) {
  const Digest name = digest(layout_of(id).secret, "place");
  return concat("allfold-", to_hex(std::as_bytes(std::span{name})));
}

std::uint16_t port_for(const UniqueId& id) { return 20'000 + prove(id, "port", 0)[0] % 10'000; }

bool was_made_here(const UniqueId& id) { return layout_of(id).machine == machine_key(); }

Digest prove(const UniqueId& id, std::string_view role, std::uint64_t nonce) {
  return digest(layout_of(id).secret, concat("proof ", role, " ", nonce));
}

UniqueId derive_id(const UniqueId& parent, std::string_view purpose) {
  const IdLayout old = layout_of(parent);
  return std::bit_cast<UniqueId>(
      IdLayout{.secret = digest(old.secret, concat("child ", purpose)), .kind = old.kind});
}

UniqueId id_for_job(std::string_view job) {
  return std::bit_cast<UniqueId>(
      IdLayout{.secret = digest({geteuid(), 0}, job), .kind = IdKind::job});
}

UniqueId id_for_wide_job(std::string_view job) {
  return std::bit_cast<UniqueId>(IdLayout{.secret = digest({0, 1}, job), .kind = IdKind::job});
}

bool admits_own_user_only(const UniqueId& id) { return layout_of(id).kind != IdKind::random; }

UniqueId id_for_address(std::string_view address, const ServerAddress& server) {
  const IdLayout layout{.secret = digest({0, 2}, address), .kind = IdKind::address};
  return with_server_address(std::bit_cast<UniqueId>(layout), server);
}

bool stands_for_address(const UniqueId& id) { return layout_of(id).kind == IdKind::address; }

ServerAddress server_address_of(const UniqueId& id) {
  const IdLayout layout = layout_of(id);
  ServerAddress server{layout.machine, layout.port};
  Address address = address_base;
  std::span<const std::uint8_t> rest = layout.addresses;
  while (server.addresses.size() < layout.address_count && !rest.empty()) {
    const std::size_t start = rest.front() / 16U;
    const std::size_t length = rest.front() % 16U + 1;
    if (start + length > address.size() || length >= rest.size()) break;
    std::ranges::copy(rest.subspan(1, length), address.begin() + start);
    rest = rest.subspan(1 + length);
    server.addresses.push_back(address);
  }
  return server;
}

UniqueId with_server_address(const UniqueId& id, const ServerAddress& server) {
  const IdLayout old = layout_of(id);
  IdLayout layout{
      .secret = old.secret, .machine = server.machine, .port = server.port, .kind = old.kind};
  Address previous = address_base;
  std::span<std::uint8_t> rest = layout.addresses;
  for (const Address& address : server.addresses) {
    std::size_t start = 0;
    std::size_t end = address.size();
    while (start + 1 < end && address[start] == previous[start]) ++start;
    while (start + 1 < end && address[end - 1] == previous[end - 1]) --end;
    const std::size_t length = end - start;
    if (length >= rest.size()) break;
    rest.front() = static_cast<std::uint8_t>(16 * start + length - 1);
    std::copy_n(address.begin() + start, length, rest.begin() + 1);
    rest = rest.subspan(1 + length);
    ++layout.address_count;
    previous = address;
  }
  return std::bit_cast<UniqueId>(layout);
}

}  // namespace bootstrap

UniqueId UniqueId::generate_local() {
  return std::bit_cast<UniqueId>(bootstrap::IdLayout{.secret = {random_word(), random_word()},
                                                     .machine = bootstrap::machine_key()});
}

UniqueId UniqueId::from_hex(std::string_view text) {
  const std::string digits = normalised(text);
  UniqueId id;
  if (digits.size() != 2 * id.bytes.size()) {
    throw InvalidArgumentError(concat("unique id has ", digits.size(), " characters; it needs ",
                                      2 * id.bytes.size(), " hexadecimal digits"));
  }
  for (std::size_t i = 0; i < id.bytes.size(); ++i) {
    const char* pair = &digits[2 * i];
    std::uint8_t byte = 0;
    if (std::from_chars(pair, pair + 2, byte, 16).ptr != pair + 2) {
      throw InvalidArgumentError(
          concat("unique id holds \"", std::string_view{pair, 2}, "\", which is not hexadecimal"));
    }
    id.bytes[i] = std::byte{byte};
  }
  return id;
}

std::string UniqueId::hex() const { return to_hex(bytes); }

}  // namespace allfold
