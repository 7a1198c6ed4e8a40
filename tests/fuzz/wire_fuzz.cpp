// Every message that a rank reads from a socket goes through `decode`, and every one from UCX
// through `read_envelope`.
#include <algorithm>
#include <cstdint>
#include <cstdlib>

#include "control/wire.hpp"
#include "net/envelope.hpp"

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  const auto bytes = std::as_bytes(std::span{data, size});
  const auto message = allfold::control::decode(bytes);
  if (message && !std::ranges::equal(allfold::control::encode(*message), bytes)) std::abort();
  const auto envelope = allfold::net::read_envelope(bytes, 3);
  if (envelope && (envelope->source >= 3 || envelope->lane >= allfold::net::lanes)) std::abort();
  return 0;
}
