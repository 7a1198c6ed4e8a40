#include <unistd.h>

#include <cstdlib>

#include "bench/contender.hpp"
#include "bench/contenders/nccl_api.hpp"

namespace allfold::bench {
namespace {

/// The first version that lets ranks share a GPU.
constexpr int sharing_version = 23000;

void set_default(const char* variable, const std::string& value) {
  setenv(variable, value.c_str(), 0);
}

JsonObject nccl_environment() {
  JsonObject variables;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view text = *entry;
    const std::size_t equals = text.find('=');
    if (text.starts_with("NCCL_") || text.starts_with("CUDA_DEVICE_MAX_CONNECTIONS=")) {
      variables.add(text.substr(0, equals), text.substr(equals + 1));
    }
  }
  return variables;
}

class Nccl final : public Contender {
 public:
  explicit Nccl(const Context& context)
      : Contender(context),
        api_(context.settings.peer_library),
        stream_(context.engine.stream().handle) {
    api_.version(&version_);
    Team& team = context.team;
    if (version_ < sharing_version && ranks_per_gpu(context.settings, team.size()) > 1) {
      throw Refusal("--against: ranks can share a GPU from NCCL 2.30 on, but " + api_.init.file() +
                    " is " + version_text());
    }
    const NcclApi::Id id = team.share([&] {
      NcclApi::Id fresh{};
      api_.make_id(&fresh);
      return fresh;
    });
    set_up_time_ = time_set_up(team, [&] { api_.init(&comm_, team.size(), id, rank_); });
  }

  ~Nccl() override { api_.destroy.clean_up(comm_); }

  [[nodiscard]] const char* label() const override { return "nccl"; }

  [[nodiscard]] JsonObject identity() const override {
    return JsonObject{}
        .add("version", "NCCL " + version_text())
        .add("library", api_.init.file())
        .add("set_up_us", set_up_time_)
        .add("environment", nccl_environment());
  }

  Memory allocate(std::size_t bytes) override {
    void* data = nullptr;
    api_.allocate(&data, bytes);
    return {static_cast<std::byte*>(data),
            [this](void* memory) { api_.deallocate.clean_up(memory); }};
  }

  /// Its own memory becomes a symmetric window, which is its fastest path.
  std::shared_ptr<void> enrol(const Memory& memory, std::size_t bytes) override {
    std::byte* const data = memory.get();
    const bool window = context_.settings.buffers == BufferKind::allocator;
    NcclApi::Handle handle = nullptr;
    if (window) {
      api_.register_window(comm_, data, bytes, &handle, NcclApi::symmetric_window);
    } else {
      api_.register_buffer(comm_, data, bytes, &handle);
    }
    return {handle, [this, window](void* held) {
              (window ? api_.drop_window : api_.drop_buffer).clean_up(comm_, held);
            }};
  }

  void call(const std::byte* send, std::byte* recv) override {
    const std::size_t count = work_.count;
    const int root = work_.root;
    switch (work_.collective) {
      case Collective::all_reduce:
        return api_.all_reduce(send, recv, count, type_, op_, comm_, stream_);
      case Collective::reduce:
        return api_.reduce(send, recv, count, type_, op_, root, comm_, stream_);
      case Collective::reduce_scatter:
        return api_.reduce_scatter(send, recv, count, type_, op_, comm_, stream_);
      case Collective::all_gather: return api_.all_gather(send, recv, count, type_, comm_, stream_);
      case Collective::gather: return api_.gather(send, recv, count, type_, root, comm_, stream_);
      case Collective::scatter: return api_.scatter(send, recv, count, type_, root, comm_, stream_);
      case Collective::broadcast:
        return api_.broadcast(send, recv, count, type_, root, comm_, stream_);
      case Collective::all_to_all: return api_.all_to_all(send, recv, count, type_, comm_, stream_);
      case Collective::sendrecv: return exchange(send, recv);
      case Collective::barrier: return;
    }
  }

 private:
  [[nodiscard]] std::string version_text() const {
    return std::to_string(version_ / 10000) + "." + std::to_string(version_ / 100 % 100) + "." +
           std::to_string(version_ % 100);
  }

  bool prepare() override {
    const auto type = NcclApi::code(work_.type, NcclApi::types);
    const auto op = NcclApi::code(work_.op, NcclApi::ops);
    if (!type || !op) return false;
    type_ = *type;
    op_ = *op;
    switch (work_.collective) {
      case Collective::gather: return static_cast<bool>(api_.gather);
      case Collective::scatter: return static_cast<bool>(api_.scatter);
      case Collective::all_to_all: return api_.all_to_all && !work_.in_place;
      default: return work_.collective != Collective::barrier;
    }
  }

  void exchange(const std::byte* send, std::byte* recv) {
    api_.group_start();
    for_each_message(
        send, recv,
        [&](const void* data, int to) { api_.send(data, work_.count, type_, to, comm_, stream_); },
        [&](void* data, int from) { api_.recv(data, work_.count, type_, from, comm_, stream_); });
    api_.group_end();
  }

  NcclApi api_;
  NcclApi::Handle stream_;
  NcclApi::Handle comm_ = nullptr;
  double set_up_time_ = 0;
  int version_ = 0;
  int type_ = 0;
  int op_ = 0;
};

}  // namespace

void prepare_nccl_environment(const Settings& settings, int ranks) {
  set_default("NCCL_DEBUG", "WARN");
  if (ranks_per_host(settings, ranks) == ranks) {
    set_default("NCCL_SOCKET_IFNAME", "lo");
    set_default("NCCL_IB_DISABLE", "1");
  }
  set_default("NCCL_RAS_ENABLE", "0");
  if (settings.threads) {
    // NCCL's own streams must not queue behind a rank's spinning kernel, nor may a rank connect
    // while another's kernel waits. CUDA reads the first as it starts, which counting GPUs does.
    set_default("CUDA_DEVICE_MAX_CONNECTIONS", "32");
    set_default("NCCL_RUNTIME_CONNECT", "0");
  }
  const int sharing = ranks_per_gpu(settings, ranks);
  if (sharing > 1) set_default("NCCL_MULTI_RANK_GPU_ENABLE", "1");
  // All ranks' blocks must be resident at once. Its default leaves room for two ranks.
  if (sharing > 2) set_default("NCCL_MAX_CTAS", std::to_string(std::max(128 / sharing, 1)));
}

std::unique_ptr<Contender> make_nccl(const Context& context) {
  return std::make_unique<Nccl>(context);
}

}  // namespace allfold::bench
