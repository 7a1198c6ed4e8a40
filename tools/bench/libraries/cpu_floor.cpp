// What a call costs on one host if every buffer is in shared memory and no copy waits for a peer.
#include <fcntl.h>
#include <sched.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <set>

#include "bench/timed_library.hpp"
#include "util/math.hpp"
#include "util/text.hpp"

namespace allfold::bench {
namespace {

/// Two lines, since some processors fetch them in pairs.
constexpr std::size_t flag_stride = 128;
/// A rank may have moved to this core since it last said where it was.
constexpr unsigned most_looks = 256;

struct alignas(flag_stride) FloorFlag {
  std::atomic<std::uint64_t> calls_begun;
  /// Where the rank began the last of them. It is kept only if ranks outnumber cores.
  std::atomic<int> core;
};

/// One pass of a rank. Its offsets count from the rank's own input and output.
struct FloorCopy {
  std::vector<std::ptrdiff_t> from;
  std::ptrdiff_t to;
  std::size_t bytes;
};

/// Reads and writes what a reduction does, with the cheapest arithmetic, in whole vectors. The
/// benchmark's buffers are padded enough for that.
[[gnu::always_inline]] inline void fold_vectors(const FloorCopy& copy, const std::byte* send,
                                                std::byte* recv) {
  using Vector [[gnu::vector_size(32), gnu::aligned(1), gnu::may_alias]] = std::uint64_t;
  const std::span<const std::ptrdiff_t> sources{copy.from};
  auto* to = reinterpret_cast<Vector*>(recv + copy.to);
  for (const std::byte* end = send + copy.bytes; send < end; send += 2 * sizeof(Vector)) {
    Vector low{};
    Vector high{};
    for (const std::ptrdiff_t source : sources) {
      const auto* from = reinterpret_cast<const Vector*>(send + source);
      low ^= from[0];
      high ^= from[1];
    }
    *to++ = low;
    *to++ = high;
  }
}

#ifdef __x86_64__
[[gnu::target("avx2")]] void fold_with_avx2(const FloorCopy& copy, const std::byte* send,
                                            std::byte* recv) {
  fold_vectors(copy, send, recv);
}
#endif

void run_copy(const FloorCopy& copy, const std::byte* send, std::byte* recv) {
  if (copy.from.size() == 1) {
    std::memcpy(recv + copy.to, send + copy.from[0], copy.bytes);
    return;
  }
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2")) return fold_with_avx2(copy, send, recv);
#endif
  fold_vectors(copy, send, recv);
}

bool ranks_outnumber_cores(ControlComm& control) {
  cpu_set_t cores{};
  sched_getaffinity(0, sizeof cores, &cores);
  for (const cpu_set_t& more : control.all_gather<cpu_set_t>({cores}))
    CPU_OR(&cores, &cores, &more);
  return control.size() > CPU_COUNT(&cores);
}

/// The same zeroed memory on every rank, or null on every rank.
Memory map_on_all_ranks(ControlComm& control, std::size_t bytes) {
  int file = -1;
  const auto [process, number] = control.broadcast([&] {
    file = memfd_create("allfold-bench-floor", MFD_CLOEXEC);
    return std::array{getpid(), ftruncate(file, static_cast<off_t>(bytes)) == 0 ? file : -1};
  });
  if (control.rank() != 0)
    file = open(concat("/proc/", process, "/fd/", number).c_str(), O_RDWR | O_CLOEXEC);
  void* start =
      number < 0 ? MAP_FAILED : mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  Memory memory;
  if (start != MAP_FAILED)
    memory = {static_cast<std::byte*>(start), [bytes](std::byte* data) { munmap(data, bytes); }};
  const bool is_everywhere = control.sum(memory ? 0 : 1) == 0;
  if (file >= 0) close(file);
  return is_everywhere ? memory : nullptr;
}

class CpuFloor final : public TimedLibrary {
 public:
  using TimedLibrary::TimedLibrary;

  [[nodiscard]] const char* label() const override { return "floor"; }

  /// Once. The ranks' buffers lie one after another, behind the flags.
  Memory allocate(std::size_t bytes) override {
    const std::size_t ranks = context_.control.size();
    const std::size_t flag_bytes = round_up(ranks * flag_stride, 4096);
    yields_ = ranks_outnumber_cores(context_.control);
    rank_stride_ = static_cast<std::ptrdiff_t>(bytes + 4096);
    shared_ = map_on_all_ranks(context_.control, flag_bytes + ranks * rank_stride_);
    if (!shared_) return {};
    flags_ = {reinterpret_cast<FloorFlag*>(shared_.get()), ranks};
    return {shared_, shared_.get() + flag_bytes + rank_ * rank_stride_};
  }

  void call(const std::byte* send, std::byte* recv) override {
    if (yields_) flags_[rank_].core.store(sched_getcpu(), std::memory_order_relaxed);
    flags_[rank_].calls_begun.store(++calls_, std::memory_order_release);
    for (const FloorCopy& copy : copies_) run_copy(copy, send, recv);
    for (const int source : sources_) {
      for (unsigned looks = 1; is_behind(flags_[source]); ++looks) {
        if (yields_ && (holds_up_a_rank() || looks % most_looks == 0)) sched_yield();
      }
    }
  }

 private:
  [[nodiscard]] bool is_behind(const FloorFlag& flag) const {
    return flag.calls_begun.load(std::memory_order_acquire) < calls_;
  }

  [[nodiscard]] bool holds_up_a_rank() const {
    return std::ranges::any_of(flags_, [this, core = sched_getcpu()](const FloorFlag& flag) {
      return flag.core.load(std::memory_order_relaxed) == core && is_behind(flag);
    });
  }

  [[nodiscard]] std::ptrdiff_t offset(int rank, std::size_t piece, std::size_t byte = 0) const {
    return (rank - rank_) * rank_stride_ +
           static_cast<std::ptrdiff_t>(piece * work_.piece_bytes() + byte);
  }

  bool prepare() override {
    copies_.clear();
    if (reduces(work_.collective)) {
      plan_reduction();
    } else if (work_.collective == WorkKind::gather) {
      copies_.push_back({{0}, offset(work_.root, rank_), work_.piece_bytes()});
    } else {
      plan_moves();
    }
    find_sources();
    return shared_ != nullptr;
  }

  void plan_moves() {
    for (std::size_t piece = 0; const PieceLabel& label : WorkBuffers(work_, rank_).output) {
      const std::vector<PieceLabel> input = WorkBuffers{work_, label.source}.input;
      const auto at = std::ranges::find(input, label.tag, &PieceLabel::tag) - input.begin();
      copies_.push_back({{offset(label.source, at)}, offset(rank_, piece++), work_.piece_bytes()});
    }
  }

  /// Each rank folds one slice. In an all-reduce it also fetches the other slices, each from the
  /// rank that folds it.
  void plan_reduction() {
    const std::size_t bytes = work_.piece_bytes();
    const auto from_all = [&](std::size_t piece, std::size_t byte) {
      std::vector<std::ptrdiff_t> from(work_.ranks);
      for (int rank = 0; rank < work_.ranks; ++rank) from[rank] = offset(rank, piece, byte);
      return from;
    };
    if (work_.collective == WorkKind::reduce_scatter)
      return copies_.push_back({from_all(rank_, 0), 0, bytes});
    const int receiver = has_root(work_.collective) ? work_.root : rank_;
    const std::size_t slice = round_up(divide_up(bytes, work_.ranks), flag_stride);
    for (int step = 0; step < work_.ranks; ++step) {
      const int owner = (rank_ + step) % work_.ranks;
      const std::size_t start = owner * slice;
      if (start >= bytes || (step > 0 && has_root(work_.collective))) continue;
      copies_.push_back({step == 0 ? from_all(0, start) : std::vector{offset(owner, 0, start)},
                         offset(receiver, 0, start), std::min(slice, bytes - start)});
    }
  }

  void find_sources() {
    std::set<int> sources;
    for (const PieceLabel& label : WorkBuffers{work_, rank_}.output) sources.insert(label.source);
    const bool needs_all =
        work_.collective == WorkKind::barrier || sources.contains(PieceLabel::reduced);
    sources_.clear();
    for (int rank = 0; rank < work_.ranks; ++rank) {
      if (rank != rank_ && (needs_all || sources.contains(rank))) sources_.push_back(rank);
    }
  }

  Memory shared_;
  std::span<FloorFlag> flags_;
  std::ptrdiff_t rank_stride_ = 0;
  bool yields_ = false;
  std::uint64_t calls_ = 0;
  std::vector<FloorCopy> copies_;
  /// The ranks that must have begun a call before this one can end it.
  std::vector<int> sources_;
};

}  // namespace

std::unique_ptr<TimedLibrary> make_cpu_floor(const RankContext& context) {
  return std::make_unique<CpuFloor>(context);
}

}  // namespace allfold::bench
