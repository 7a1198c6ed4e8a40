// Every message that a rank reads from a socket goes through `decode`, and every one from UCX
// through `read_envelope`.
#include <algorithm>
#include <cstdint>
#include <cstdlib>

#include "bootstrap/messages.hpp"
#include "health/gossip_messages.hpp"
#include "transport/ucx_envelope.hpp"

namespace {

template <class Variant>
void check_round_trip(std::span<const std::byte> bytes) {
  const auto message = allfold::bootstrap::decode<Variant>(bytes);
  if (message && !std::ranges::equal(allfold::bootstrap::encode(*message), bytes)) std::abort();
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  const auto bytes = std::as_bytes(std::span{data, size});
  check_round_trip<allfold::bootstrap::Message>(bytes);
  check_round_trip<allfold::health::GossipMessage>(bytes);
  check_round_trip<allfold::health::GossipFrame>(bytes);
  const auto envelope = allfold::transport::read_envelope(bytes, 3);
  if (envelope &&
      (envelope->source >= 3 || envelope->channel >= allfold::transport::network_channels ||
       envelope->enclosed > allfold::transport::UcxEnvelope::most_enclosed))
    std::abort();
  return 0;
}
