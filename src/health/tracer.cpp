#include "health/tracer.hpp"

#include "health/naming.hpp"

namespace allfold::health {

std::uint64_t Tracer::begin(std::uint64_t number, const Signature& signature, std::uint64_t bytes,
                            std::int64_t time, bool is_replayed) {
  const CallKind kind = signature.kind();
  const bool has_peer = is_point_to_point(kind) || is_to_root(kind) || is_from_root(kind);
  constexpr std::uint8_t none = 0xFF;
  return file_->add(
      {.sequence = 0,
       .number = number,
       .collective = is_point_to_point(kind) ? 0 : ++collectives_,
       .begin = time,
       .end = 0,
       .bytes = bytes,
       .member = member_,
       .peer = has_peer ? static_cast<std::int32_t>(signature.detail() % max_ranks) : -1,
       .kind = static_cast<std::uint8_t>(kind),
       .type = row_of(kind).flow != Flow::none ? static_cast<std::uint8_t>(signature.type()) : none,
       .op = is_reduction(kind) && kind != CallKind::all_reduce_rms_norm
                 ? static_cast<std::uint8_t>(signature.op())
                 : none,
       .flags = static_cast<std::uint8_t>(is_replayed ? TracedCall::replayed : 0),
       .unawaited_microseconds = 0});
}

void Tracer::add_polling(const Signature& receive, std::int64_t since, std::int64_t until) {
  file_->end(begin(0, receive, 0, since), until, TracedCall::polled, 0);
}

void Tracer::note_identity() const {
  const RankSlot& slot = board_.slot(rank_);
  const RankIdentity identity = slot.identity.load();
  file_->note(
      JsonObject{}
          .add("member", member_)
          .add("id", to_hex(id_))
          .add("job", to_hex(identity.job))
          .add("group", group_name(board_, rank_))
          .add("size", board_.size())
          .add("rank", rank_)
          .add("global_rank", identity.global_rank)
          .add("host", identity.host)
          .add("host_name", identity.host_name.str())
          .add("scheduling_microseconds", static_cast<int>(board_.header().scheduling_delay / 1000))
          .add("device", name(slot.device < 0 ? Device::cpu() : Device::cuda(slot.device))));
}

void Tracer::note_failure(const Error& error) noexcept try {
  if (has_failed_.exchange(true)) return;
  file_->note(JsonObject{}.add("member", member_).add("error", std::string_view{error.what()}));
} catch (const std::bad_alloc&) {
  // The failure itself matters more.
}

void Tracer::note_link(const WorstLink& link) {
  if (link.is_slow == 0 || !slow_links_.insert(link.from_host).second) return;
  file_->note(JsonObject{}.add("member", member_).add("slow_link_from", link.from_host));
}

}  // namespace allfold::health
