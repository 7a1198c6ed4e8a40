#include <climits>
#include <cstring>

#include "bench/contender.hpp"
#include "bench/contenders/mpi_api.hpp"

namespace allfold::bench {
namespace {

/// Moves the bits of types that MPI lacks.
DataType unsigned_type_like(DataType type) {
  return with_word_of_size(size_of(type), [](auto word) { return data_type_of<decltype(word)>; });
}

class Mpi final : public Contender {
 public:
  explicit Mpi(const Context& context) : Contender(context), api_(context.settings.peer_library) {
    api_.init(nullptr, nullptr);
    int rank = 0;
    int size = 0;
    api_.rank(api_.world, &rank);
    api_.size(api_.world, &size);
    if (rank != rank_ || size != context.team.size()) {
      throw Refusal("--against: " + api_.init.file() + " needs ranks started by its own launcher");
    }
  }

  ~Mpi() override { api_.finalize.clean_up(); }

  [[nodiscard]] const char* label() const override { return "mpi"; }

  [[nodiscard]] JsonObject identity() const override {
    std::string text(8192, '\0');  // The most that either interface writes.
    int length = 0;
    api_.library_version(text.data(), &length);
    text.resize(std::strcspn(text.c_str(), ",\n"));
    return JsonObject{}.add("version", text).add("library", api_.init.file());
  }

  void call(const std::byte* send, std::byte* recv) override {
    const MpiApi::Handle world = api_.world;
    const int root = work_.root;
    const void* in = in_place_ ? api_.in_place : send;
    switch (work_.collective) {
      case Collective::all_reduce: return api_.all_reduce(in, recv, count_, type_, op_, world);
      case Collective::reduce: return api_.reduce(in, recv, count_, type_, op_, root, world);
      case Collective::reduce_scatter:
        return api_.reduce_scatter(in, recv, count_, type_, op_, world);
      case Collective::all_gather:
        return api_.all_gather(in, count_, type_, recv, count_, type_, world);
      case Collective::gather:
        return api_.gather(in, count_, type_, recv, count_, type_, root, world);
      case Collective::scatter:
        return api_.scatter(send, count_, type_, in_place_ ? api_.in_place : recv, count_, type_,
                            root, world);
      case Collective::broadcast: return broadcast(send, recv);
      case Collective::all_to_all:
        return api_.all_to_all(in, count_, type_, recv, count_, type_, world);
      case Collective::sendrecv: return exchange(send, recv);
      case Collective::barrier: return api_.barrier(world);
    }
  }

  /// MPI may need a rank that is done to keep calling it before the others can finish.
  void settle() override { api_.barrier(api_.world); }

 private:
  bool prepare() override {
    const bool reduction = reduces(work_.collective);
    const auto type = api_.handle(reduction ? work_.type : unsigned_type_like(work_.type));
    const auto op = api_.handle(work_.op);
    // In place, MPI's reduce-scatter leaves its result elsewhere in the buffer.
    const bool differs = work_.in_place && work_.collective == Collective::reduce_scatter;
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

std::unique_ptr<Contender> make_mpi(const Context& context) {
  return std::make_unique<Mpi>(context);
}

}  // namespace allfold::bench
