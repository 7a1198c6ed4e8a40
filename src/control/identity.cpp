#include "control/identity.hpp"

#include <unistd.h>

#include <bit>
#include <cstring>

#include "allfold/error.hpp"
#include "base/process.hpp"
#include "base/text.hpp"

namespace allfold {
namespace control {
namespace {

struct IdLayout {
  static constexpr std::array<char, 8> expected_magic{'a', 'l', 'l', 'f', 'o', 'l', 'd', 1};

  std::array<char, 8> magic = expected_magic;
  std::uint64_t own_user_only = 0;
  Digest secret{};
  Venue venue{};
};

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

void check_id(const UniqueId& id) {
  if (layout_of(id).magic == IdLayout::expected_magic) return;
  throw InvalidArgumentError(concat("unique id starts with ", to_hex(std::span{id.bytes}.first(8)),
                                    ", so Allfold did not make it; generate one on one rank and "
                                    "pass its 128 bytes to the others"));
}

std::string meeting_place(const UniqueId& id) {
  const Digest place = digest(layout_of(id).secret, "place");
  return concat("allfold-", to_hex(std::as_bytes(std::span{place})));
}

Digest prove(const UniqueId& id, std::string_view role, std::uint64_t nonce) {
  return digest(layout_of(id).secret, concat("proof ", role, " ", nonce));
}

UniqueId derive_id(const UniqueId& parent, std::string_view purpose) {
  IdLayout child = layout_of(parent);
  child.venue = {};
  child.secret = digest(child.secret, concat("child ", purpose));
  return std::bit_cast<UniqueId>(child);
}

UniqueId id_for_job(std::string_view job) {
  return std::bit_cast<UniqueId>(
      IdLayout{.own_user_only = 1, .secret = digest({geteuid(), 0}, job)});
}

UniqueId id_for_wide_job(std::string_view job) {
  return std::bit_cast<UniqueId>(IdLayout{.own_user_only = 1, .secret = digest({0, 1}, job)});
}

Venue venue_of(const UniqueId& id) { return layout_of(id).venue; }

UniqueId with_venue(const UniqueId& id, const Venue& venue) {
  IdLayout layout = layout_of(id);
  layout.venue = venue;
  return std::bit_cast<UniqueId>(layout);
}

bool admits_own_user_only(const UniqueId& id) { return layout_of(id).own_user_only != 0; }

}  // namespace control

UniqueId UniqueId::generate_local() {
  return std::bit_cast<UniqueId>(control::IdLayout{.secret = {random_word(), random_word()}});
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
