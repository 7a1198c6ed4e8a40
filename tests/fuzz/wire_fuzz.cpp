// Every message that a rank reads from a socket goes through `decode`, and every one from UCX
// through `read_envelope`.
#include <algorithm>
#include <cstdint>
#include <cstdlib>

#include "bootstrap/messages.hpp"
#include "transport/ucx_envelope.hpp"

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  const auto bytes = std::as_bytes(std::span{data, size});
  const auto message = allfold::bootstrap::decode(bytes);
  if (message && !std::ranges::equal(allfold::bootstrap::encode(*message), bytes)) std::abort();
  const auto envelope = allfold::transport::read_envelope(bytes, 3);
  if (envelope && (envelope->source >= 3 || envelope->channel >= allfold::transport::channels))
    std::abort();
  return 0;
}
