#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <optional>
#include <string>

#include "allfold/types.hpp"
#include "bench/libraries/shared_object.hpp"
#include "bench/timed_library.hpp"
#include "util/text.hpp"

namespace allfold::bench {
namespace {

/// The part of NCCL's binary interface that the benchmark uses.
struct NcclApi {
  using UniqueIdBytes = std::array<char, 128>;
  /// A communicator, a stream, a registration or a window.
  using Handle = void*;
  using In = const void*;
  using Out = void*;
  using Count = std::size_t;

  static constexpr int symmetric_window = 1;
  /// In the order of their codes.
  static constexpr std::array ops{Op::sum, Op::prod, Op::max, Op::min, Op::avg};
  static constexpr std::array types{
      DataType::int8,    DataType::uint8,    DataType::int32,       DataType::uint32,
      DataType::int64,   DataType::uint64,   DataType::float16,     DataType::float32,
      DataType::float64, DataType::bfloat16, DataType::float8_e4m3, DataType::float8_e5m2};

  template <class T, std::size_t N>
  static std::optional<int> code(T value, const std::array<T, N>& known) {
    const auto found = std::find(known.begin(), known.end(), value);
    if (found == known.end()) return std::nullopt;
    return static_cast<int>(found - known.begin());
  }

  explicit NcclApi(const std::string& path) : library(path, {"libnccl.so.2"}, RTLD_LOCAL) {}

  SharedObject library;
  LoadedFunction<int*> version{library, "ncclGetVersion"};
  LoadedFunction<UniqueIdBytes*> make_id{library, "ncclGetUniqueId"};
  LoadedFunction<Handle*, int, UniqueIdBytes, int> init{library, "ncclCommInitRank"};
  LoadedFunction<Handle> destroy{library, "ncclCommDestroy"};
  LoadedFunction<void**, Count> allocate{library, "ncclMemAlloc"};
  LoadedFunction<void*> deallocate{library, "ncclMemFree"};
  LoadedFunction<Handle, Out, Count, Handle*> register_buffer{library, "ncclCommRegister"};
  LoadedFunction<Handle, Handle> drop_buffer{library, "ncclCommDeregister"};
  LoadedFunction<Handle, Out, Count, Handle*, int> register_window{library,
                                                                   "ncclCommWindowRegister"};
  LoadedFunction<Handle, Handle> drop_window{library, "ncclCommWindowDeregister"};
  LoadedFunction<> group_start{library, "ncclGroupStart"};
  LoadedFunction<> group_end{library, "ncclGroupEnd"};
  LoadedFunction<In, Out, Count, int, int, Handle, Handle> all_reduce{library, "ncclAllReduce"};
  LoadedFunction<In, Out, Count, int, int, int, Handle, Handle> reduce{library, "ncclReduce"};
  LoadedFunction<In, Out, Count, int, int, Handle, Handle> reduce_scatter{library,
                                                                          "ncclReduceScatter"};
  LoadedFunction<In, Out, Count, int, Handle, Handle> all_gather{library, "ncclAllGather"};
  LoadedFunction<In, Out, Count, int, int, Handle, Handle> broadcast{library, "ncclBroadcast"};
  LoadedFunction<In, Count, int, int, Handle, Handle> send{library, "ncclSend"};
  LoadedFunction<Out, Count, int, int, Handle, Handle> recv{library, "ncclRecv"};
  /// These three came in NCCL 2.28.
  LoadedFunction<In, Out, Count, int, Handle, Handle> all_to_all{library, "ncclAlltoAll"};
  LoadedFunction<In, Out, Count, int, int, Handle, Handle> gather{library, "ncclGather"};
  LoadedFunction<In, Out, Count, int, int, Handle, Handle> scatter{library, "ncclScatter"};
};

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

class Nccl final : public TimedLibrary {
 public:
  explicit Nccl(const RankContext& context)
      : TimedLibrary(context),
        api_(context.settings.peer_library),
        stream_(context.runtime.stream().handle) {
    api_.version(&version_);
    ControlComm& control = context.control;
    if (version_ < sharing_version && ranks_per_gpu(context.settings, control.size()) > 1) {
      throw Refusal("--against: ranks can share a GPU from NCCL 2.30 on, but " + api_.init.file() +
                    " is " + version_text());
    }
    const NcclApi::UniqueIdBytes id = control.broadcast([&] {
      NcclApi::UniqueIdBytes fresh{};
      api_.make_id(&fresh);
      return fresh;
    });
    set_up_time_ = time_set_up(control, [&] { api_.init(&comm_, control.size(), id, rank_); });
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
  std::shared_ptr<void> register_buffer(const Memory& memory, std::size_t bytes) override {
    std::byte* const data = memory.get();
    const bool window = context_.settings.buffers == BufferSource::allocator;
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
      case WorkKind::all_reduce:
        return api_.all_reduce(send, recv, count, type_, op_, comm_, stream_);
      case WorkKind::reduce:
        return api_.reduce(send, recv, count, type_, op_, root, comm_, stream_);
      case WorkKind::reduce_scatter:
        return api_.reduce_scatter(send, recv, count, type_, op_, comm_, stream_);
      case WorkKind::all_gather: return api_.all_gather(send, recv, count, type_, comm_, stream_);
      case WorkKind::gather: return api_.gather(send, recv, count, type_, root, comm_, stream_);
      case WorkKind::scatter: return api_.scatter(send, recv, count, type_, root, comm_, stream_);
      case WorkKind::broadcast:
        return api_.broadcast(send, recv, count, type_, root, comm_, stream_);
      case WorkKind::all_to_all: return api_.all_to_all(send, recv, count, type_, comm_, stream_);
      case WorkKind::sendrecv: return exchange(send, recv);
      case WorkKind::barrier: return;
    }
  }

 private:
  [[nodiscard]] std::string version_text() const {
    return concat(version_ / 10000, ".", version_ / 100 % 100, ".", version_ % 100);
  }

  bool prepare() override {
    const auto type = NcclApi::code(work_.type, NcclApi::types);
    const auto op = NcclApi::code(work_.op, NcclApi::ops);
    if (!type || !op) return false;
    type_ = *type;
    op_ = *op;
    switch (work_.collective) {
      case WorkKind::gather: return static_cast<bool>(api_.gather);
      case WorkKind::scatter: return static_cast<bool>(api_.scatter);
      case WorkKind::all_to_all: return api_.all_to_all && !work_.in_place;
      default: return work_.collective != WorkKind::barrier;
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

void prepare_nccl_environment(const BenchSettings& settings, int ranks) {
  set_default("NCCL_DEBUG", "WARN");
  if (ranks_per_machine(settings, ranks) == ranks) {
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

std::unique_ptr<TimedLibrary> make_nccl(const RankContext& context) {
  return std::make_unique<Nccl>(context);
}

}  // namespace allfold::bench
