#include <climits>
#include <cstdint>
#include <cstring>
#include <optional>
#include <string>

#include "allfold/types.hpp"
#include "bench/libraries/shared_object.hpp"
#include "bench/timed_library.hpp"

namespace allfold::bench {
namespace {

/// The part of MPI that the benchmark uses, in the binary interfaces of Open MPI and of MPICH.
struct MpiApi {
  /// An address in Open MPI and an int in MPICH. As an argument, either takes one word.
  using Handle = std::intptr_t;
  using In = const void*;
  using Out = void*;

  /// Open MPI's plug-ins expect its symbols to be global.
  explicit MpiApi(const std::string& path)
      : library(path, {"libmpi.so.40", "libmpi.so.12", "libmpich.so.12"}, RTLD_GLOBAL) {}

  [[nodiscard]] Handle constant(const std::string& open_mpi_name, Handle mpich_value) const {
    if (!is_open_mpi) return mpich_value;
    return reinterpret_cast<Handle>(library.find("ompi_mpi_" + open_mpi_name));
  }

  [[nodiscard]] std::optional<Handle> handle(DataType type) const {
    switch (type) {
      case DataType::int8: return constant("int8_t", 0x4c000137);
      case DataType::int16: return constant("int16_t", 0x4c000238);
      case DataType::int32: return constant("int32_t", 0x4c000439);
      case DataType::int64: return constant("int64_t", 0x4c00083a);
      case DataType::uint8: return constant("uint8_t", 0x4c00013b);
      case DataType::uint16: return constant("uint16_t", 0x4c00023c);
      case DataType::uint32: return constant("uint32_t", 0x4c00043d);
      case DataType::uint64: return constant("uint64_t", 0x4c00083e);
      case DataType::float32: return constant("float", 0x4c00040a);
      case DataType::float64: return constant("double", 0x4c00080b);
      default: return std::nullopt;
    }
  }

  [[nodiscard]] std::optional<Handle> handle(Op op) const {
    switch (op) {
      case Op::max: return constant("op_max", 0x58000001);
      case Op::min: return constant("op_min", 0x58000002);
      case Op::sum: return constant("op_sum", 0x58000003);
      case Op::prod: return constant("op_prod", 0x58000004);
      case Op::bit_and: return constant("op_band", 0x58000006);
      case Op::bit_or: return constant("op_bor", 0x58000008);
      case Op::bit_xor: return constant("op_bxor", 0x5800000a);
      default: return std::nullopt;
    }
  }

  SharedObject library;
  bool is_open_mpi = library.find("ompi_mpi_comm_world") != nullptr;
  Handle world = constant("comm_world", 0x44000000);
  Out in_place = reinterpret_cast<Out>(Handle{is_open_mpi ? 1 : -1});
  Out no_statuses = reinterpret_cast<Out>(Handle{is_open_mpi ? 0 : 1});
  std::size_t request_bytes = is_open_mpi ? sizeof(void*) : sizeof(int);

  LoadedFunction<int*, char***> init{library, "MPI_Init"};
  LoadedFunction<> finalize{library, "MPI_Finalize"};
  LoadedFunction<char*, int*> library_version{library, "MPI_Get_library_version"};
  LoadedFunction<Handle, int*> rank{library, "MPI_Comm_rank"};
  LoadedFunction<Handle, int*> size{library, "MPI_Comm_size"};
  LoadedFunction<Handle, int, int, Handle, Handle*> split_by_type{library, "MPI_Comm_split_type"};
  LoadedFunction<Handle*> free_comm{library, "MPI_Comm_free"};
  LoadedFunction<Handle> barrier{library, "MPI_Barrier"};
  LoadedFunction<In, Out, int, Handle, Handle, Handle> all_reduce{library, "MPI_Allreduce"};
  LoadedFunction<In, Out, int, Handle, Handle, int, Handle> reduce{library, "MPI_Reduce"};
  LoadedFunction<In, Out, int, Handle, Handle, Handle> reduce_scatter{library,
                                                                      "MPI_Reduce_scatter_block"};
  LoadedFunction<In, int, Handle, Out, int, Handle, Handle> all_gather{library, "MPI_Allgather"};
  LoadedFunction<In, int, Handle, Out, int, Handle, Handle> all_to_all{library, "MPI_Alltoall"};
  LoadedFunction<In, int, Handle, Out, int, Handle, int, Handle> gather{library, "MPI_Gather"};
  LoadedFunction<In, int, Handle, Out, int, Handle, int, Handle> scatter{library, "MPI_Scatter"};
  LoadedFunction<In, int, Handle, int, Handle> broadcast{library, "MPI_Bcast"};
  LoadedFunction<In, int, Handle, int, int, Handle, Out> send{library, "MPI_Isend"};
  LoadedFunction<Out, int, Handle, int, int, Handle, Out> recv{library, "MPI_Irecv"};
  LoadedFunction<int, Out, Out> wait_all{library, "MPI_Waitall"};
};

/// Moves the bits of types that MPI lacks.
DataType unsigned_type_like(DataType type) {
  return with_word_of_size(size_of(type), [](auto word) { return data_type_of<decltype(word)>; });
}

class Mpi final : public TimedLibrary {
 public:
  explicit Mpi(const RankContext& context)
      : TimedLibrary(context), api_(context.settings.peer_library) {
    api_.init(nullptr, nullptr);
    int rank = 0;
    int size = 0;
    api_.rank(api_.world, &rank);
    api_.size(api_.world, &size);
    if (rank != rank_ || size != context.control.size()) {
      throw Refusal("--against: " + api_.init.file() + " needs ranks started by its own launcher");
    }
    if (context.settings.simulates_hosts) check_hosts(context, "MPI", lowest_rank_on_host());
  }

  ~Mpi() override { api_.finalize.clean_up(); }

  [[nodiscard]] const char* label() const override { return "mpi"; }

  [[nodiscard]] JsonObject identity() const override {
    std::string text(8192, '\0');  // The most that either interface writes.
    int length = 0;
    api_.library_version(text.data(), &length);
    text.resize(std::strcspn(text.c_str(), ",\n"));
    if (uses_ucc()) text += " with UCC " + ucc_version();
    return JsonObject{}.add("version", text).add("library", api_.init.file());
  }

  void call(const std::byte* send, std::byte* recv) override {
    const MpiApi::Handle world = api_.world;
    const int root = work_.root;
    const void* in = in_place_ ? api_.in_place : send;
    switch (work_.collective) {
      case WorkKind::all_reduce: return api_.all_reduce(in, recv, count_, type_, op_, world);
      case WorkKind::reduce: return api_.reduce(in, recv, count_, type_, op_, root, world);
      case WorkKind::reduce_scatter:
        return api_.reduce_scatter(in, recv, count_, type_, op_, world);
      case WorkKind::all_gather:
        return api_.all_gather(in, count_, type_, recv, count_, type_, world);
      case WorkKind::gather:
        return api_.gather(in, count_, type_, recv, count_, type_, root, world);
      case WorkKind::scatter:
        return api_.scatter(send, count_, type_, in_place_ ? api_.in_place : recv, count_, type_,
                            root, world);
      case WorkKind::broadcast: return broadcast(send, recv);
      case WorkKind::all_to_all:
        return api_.all_to_all(in, count_, type_, recv, count_, type_, world);
      case WorkKind::sendrecv: return exchange(send, recv);
      case WorkKind::barrier: return api_.barrier(world);
    }
  }

  /// MPI may need a rank that is done to keep calling it before the others can finish.
  void settle() override { api_.barrier(api_.world); }

 private:
  [[nodiscard]] bool uses_ucc() const { return context_.settings.peer == PeerKind::ucc; }

  static std::string ucc_version() {
    void* ucc = dlopen("libucc.so.1", RTLD_LAZY | RTLD_NOLOAD);
    void* version = ucc != nullptr ? dlsym(ucc, "ucc_get_version_string") : nullptr;
    if (version == nullptr) throw Refusal("--against: this MPI has not loaded UCC");
    return reinterpret_cast<const char* (*)()>(version)();
  }

  /// Open MPI would run these itself, under UCC's name.
  [[nodiscard]] bool ucc_lacks_call() const {
    return work_.collective == WorkKind::scatter ||
           (work_.collective == WorkKind::all_to_all && work_.in_place);
  }

  /// Of those that MPI lets share memory with this one.
  int lowest_rank_on_host() {
    const int shared_memory = api_.is_open_mpi ? 0 : 1;
    MpiApi::Handle on_host = 0;
    api_.split_by_type(api_.world, shared_memory, 0, api_.constant("info_null", 0x1c000000),
                       &on_host);
    int lowest = 0;
    api_.all_reduce(&rank_, &lowest, 1, api_.handle(DataType::int32).value(),
                    api_.handle(Op::min).value(), on_host);
    api_.free_comm(&on_host);
    return lowest;
  }

  bool prepare() override {
    if (uses_ucc() && ucc_lacks_call()) return false;
    const bool reduction = reduces(work_.collective);
    const auto type = api_.handle(reduction ? work_.type : unsigned_type_like(work_.type));
    const auto op = api_.handle(work_.op);
    // In place, MPI's reduce-scatter leaves its result elsewhere in the buffer.
    const bool differs = work_.in_place && work_.collective == WorkKind::reduce_scatter;
    if (!type || !op || differs || work_.count * work_.width() > INT_MAX) return false;
    type_ = *type;
    op_ = *op;
    count_ = static_cast<int>(work_.count);
    in_place_ = work_.in_place && (rank_ == work_.root || !has_root(work_.collective));
    requests_.resize(2 * work_.pairs.size() * api_.request_bytes);
    return true;
  }

  /// MPI's has one buffer, so the root makes its own copy, once the others have theirs under way.
  void broadcast(const std::byte* send, std::byte* recv) {
    const bool is_root = rank_ == work_.root;
    api_.broadcast(is_root ? send : recv, count_, type_, work_.root, api_.world);
    if (is_root && send != recv) std::memcpy(recv, send, work_.piece_bytes());
  }

  void exchange(const std::byte* send, std::byte* recv) {
    int started = 0;
    const auto request = [&] { return &requests_[api_.request_bytes * started++]; };
    for_each_message(
        send, recv,
        [&](const void* data, int to) {
          api_.send(data, count_, type_, to, 0, api_.world, request());
        },
        [&](void* data, int from) {
          api_.recv(data, count_, type_, from, 0, api_.world, request());
        });
    api_.wait_all(started, requests_.data(), api_.no_statuses);
  }

  MpiApi api_;
  MpiApi::Handle type_ = 0;
  MpiApi::Handle op_ = 0;
  int count_ = 0;
  bool in_place_ = false;
  std::vector<std::byte> requests_;
};

}  // namespace

std::unique_ptr<TimedLibrary> make_mpi(const RankContext& context) {
  return std::make_unique<Mpi>(context);
}

}  // namespace allfold::bench
