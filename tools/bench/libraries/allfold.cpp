#include "allfold/allfold.hpp"

#include "bench/timed_library.hpp"

namespace allfold::bench {
namespace {

Communicator join(const RankContext& context, Choice forced, double& set_up_time) {
  const Options options{.device = context.runtime.device(),
                        .timeout = std::chrono::seconds{context.settings.timeout_seconds},
                        .algorithm = forced.algorithm,
                        .protocol = forced.protocol,
                        .relaxed = context.settings.relaxed};
  ControlComm& control = context.control;
  const UniqueId id = control.broadcast(UniqueId::generate);
  std::optional<Communicator> comm;
  set_up_time =
      time_set_up(control, [&] { comm.emplace(control.size(), control.rank(), id, options); });
  check_hosts(context, "Allfold", comm.value().host_of(control.rank()));
  return std::move(comm).value();
}

class Allfold final : public TimedLibrary {
 public:
  Allfold(const RankContext& context, Choice forced)
      : TimedLibrary(context),
        comm_(join(context, forced, set_up_time_)),
        stream_(context.runtime.stream()) {}

  [[nodiscard]] const char* label() const override { return "allfold"; }

  [[nodiscard]] JsonObject identity() const override {
    return JsonObject{}
        .add("instruction_set", name(comm_.options().instruction_set))
        .add("set_up_us", set_up_time_);
  }

  void explain(JsonObject& record) const override {
    if (!has_in_place_form(work_.collective)) return;
    const Choice choice = comm_.last_choice();
    record.add("algorithm", name(choice.algorithm)).add("protocol", name(choice.protocol));
  }

  Memory allocate(std::size_t bytes) override {
    return {static_cast<std::byte*>(allfold::allocate(bytes, comm_.device())), Deallocate{}};
  }

  std::shared_ptr<void> register_buffer(const Memory& memory, std::size_t bytes) override {
    return comm_.register_buffer({memory.get(), bytes}, memory);
  }

  void call(const std::byte* send, std::byte* recv) override {
    const ConstBuffer in{send, work_.count, work_.type};
    const Buffer out{recv, work_.count, work_.type};
    const ConstBuffer all_in{send, work_.count * work_.ranks, work_.type};
    const Buffer all_out{recv, work_.count * work_.ranks, work_.type};
    switch (work_.collective) {
      case WorkKind::all_reduce: return comm_.all_reduce(in, out, op_, stream_);
      case WorkKind::reduce: return comm_.reduce(in, out, op_, work_.root, stream_);
      case WorkKind::reduce_scatter: return comm_.reduce_scatter(all_in, out, op_, stream_);
      case WorkKind::all_gather: return comm_.all_gather(in, all_out, stream_);
      case WorkKind::gather: return comm_.gather(in, all_out, work_.root, stream_);
      case WorkKind::scatter: return comm_.scatter(all_in, out, work_.root, stream_);
      case WorkKind::broadcast: return comm_.broadcast(in, out, work_.root, stream_);
      case WorkKind::all_to_all: return comm_.all_to_all(all_in, all_out, stream_);
      case WorkKind::sendrecv: return group([&] { exchange(send, recv); });
      case WorkKind::barrier: return comm_.barrier(stream_);
    }
  }

  void settle() override {
    if (const auto error = comm_.error()) error->raise();
    TimedLibrary::settle();
  }

 private:
  bool prepare() override {
    op_ = work_.op == Op::premul_sum ? ReduceOp::premul_sum(premultiplier(rank_)) : work_.op;
    return true;
  }

  void exchange(const std::byte* send, std::byte* recv) {
    for_each_message(
        send, recv,
        [&](const void* data, int to) {
          comm_.send({data, work_.count, work_.type}, to, stream_);
        },
        [&](void* data, int from) {
          comm_.recv({data, work_.count, work_.type}, from, stream_);
        });
  }

  double set_up_time_ = 0;
  Communicator comm_;
  Stream stream_;
  ReduceOp op_;
};

}  // namespace

std::unique_ptr<TimedLibrary> make_allfold(const RankContext& context, Choice forced) {
  return std::make_unique<Allfold>(context, forced);
}

}  // namespace allfold::bench
