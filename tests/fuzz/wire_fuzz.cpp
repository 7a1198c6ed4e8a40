// Every message that a rank reads from a socket goes through `decode`.
#include <algorithm>
#include <cstdint>
#include <cstdlib>

#include "control/wire.hpp"

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  const auto bytes = std::as_bytes(std::span{data, size});
  const auto message = allfold::control::decode(bytes);
  if (message && !std::ranges::equal(allfold::control::encode(*message), bytes)) std::abort();
  return 0;
}
