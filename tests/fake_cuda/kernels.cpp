// A stand-in for each kernel of gpu/device/kernels.cu. It unpacks the same arguments, and runs the
// same algorithm templates.
#include "fake_cuda/block.hpp"
#include "fake_cuda/norm_math.hpp"
#include "gpu/device/algorithms/fixed_rank_ll.hpp"
#include "gpu/device/algorithms/local_norm.hpp"
#include "gpu/device/algorithms/observation.hpp"
#include "gpu/device/algorithms/parts.hpp"
#include "gpu/device/algorithms/run.hpp"
#include "gpu/device/algorithms/scheduled.hpp"
#include "gpu/device/algorithms/split_rms_norm.hpp"
#include "simulator/host_kernels.hpp"
#include "util/math.hpp"

namespace allfold::fake {
namespace {

using algorithms::GpuTask;
using algorithms::NormTask;
using gpu::Payload;
using protocol::ByteMove;
using protocol::Vector;

/// The kernels that work with any number of threads get these few, which is faster.
constexpr int few_threads = 2 * gpu::warp_threads;

template <class T, std::size_t Capacity>
T read_payload(HostBlock& block, const gpu::PayloadOf<Capacity>& payload, std::size_t offset) {
  if (payload.uploaded != nullptr) {
    block.check(payload.uploaded + offset, sizeof(T));
  } else if (offset + sizeof(T) > Capacity) {
    report_misuse("a kernel reads past the end of its payload");
  }
  return *reinterpret_cast<const T*>(payload.start() + offset);
}

template <class Packed, bool TakesParts = false>
void run_generic(HostBlock& block, const Packed& payload, const int& count) {
  for (int i = 0; i < count; ++i) {
    auto own = read_payload<gpu::Assignment>(block, payload, i * sizeof(gpu::Assignment));
    const unsigned index = block.x() - own.first_block;
    if (index >= own.blocks) continue;
    if (own.uneven_at != 0)
      own.task.route.uneven = reinterpret_cast<const ByteRange*>(payload.start() + own.uneven_at);
    block.sync();
    if (own.task.program_at == 0) {
      algorithms::run_task(block, own.task, index, own.blocks);
    } else if constexpr (std::is_same_v<Packed, gpu::MultihostPayload>) {
      if (own.task.has_parts != 0) {
        if (!TakesParts) report_misuse("the multi-host kernel has a call with parts on one host");
        algorithms::run_parts_task(block, own.task, payload.start() + own.task.program_at, index,
                                   own.blocks);
        continue;
      }
      read_payload<std::byte>(block, payload, own.task.program_at + own.task.program_bytes - 1);
      algorithms::run_scheduled(block, own.task, payload.start(), index, own.blocks);
    } else {
      report_misuse("the generic kernel has a call with a program");
    }
  }
}

void run_parts(HostBlock& block, const algorithms::LoneParts& lone) {
  algorithms::run_parts_task(block, lone.task, lone.program, block.x(), lone.task.channels);
}

template <int Most>
void run_fixed_rank_parts(HostBlock& block, const algorithms::ShortParts& fixed) {
  constexpr std::size_t quad = sizeof(Vector) / sizeof(float);
  const GpuTask& task = fixed.task;
  const auto bytes_of = [](const Vector& vector) {
    return reinterpret_cast<std::byte*>(const_cast<Vector*>(&vector));
  };
  const auto load = [&](std::uint32_t offset) {
    std::vector<FoldBuffer> buffers;
    for (int i = 0; i < fixed.buffers; ++i) {
      const std::byte* data =
          task.input + i * fixed.stride + offset / sizeof(float) * size_of(fixed.buffer_type);
      block.check(data, quad * size_of(fixed.buffer_type));
      buffers.push_back({const_cast<std::byte*>(data), fixed.buffer_type != fixed.rule.type});
    }
    Vector sum{};
    numeric::fold_partials(InstructionSet::portable, fixed.rule, buffers, {bytes_of(sum), true},
                           quad);
    return sum;
  };
  const auto store = [&](std::uint32_t offset, std::span<const Vector> vectors) {
    std::vector<FoldBuffer> buffers;
    for (const Vector& vector : vectors) buffers.push_back({bytes_of(vector), true});
    Vector results{};
    numeric::fold_partials(InstructionSet::portable, fixed.rule, buffers, {bytes_of(results)},
                           quad);
    const std::size_t width = size_of(fixed.rule.result_type);
    block.store(task.output + offset / sizeof(float) * width, quad * width, results);
  };
  const bool finished = algorithms::exchange_vectors<Most>(
      block, task, block.x(), DataType::float32, [](std::uint32_t) {}, load, store);
  algorithms::finish_share(block, task, block.x(), finished);
}

void run_push(HostBlock& block, const StackPush& push, const std::size_t& share) {
  const ByteRange own = ByteRange{0, push.count}.clip({block.x() * share, share});
  block.fold_tree([&] { return algorithms::fold_of(push, own); });
}

template <bool Ll128>
void run_ll(HostBlock& block, const GpuTask& task) {
  const Signature& call = task.at.signature;
  const auto reduce = [&](std::span<const Vector> vectors) {
    return HostBlock::reduced(call.type(), call.op(), vectors.first(task.at.ranks()));
  };
  const bool finished =
      algorithms::LlCollective<HostBlock, Ll128>(block, task, block.x()).run(reduce);
  algorithms::finish_share(block, task, block.x(), finished);
}

template <int Ranks, bool IsWhole>
void run_fixed_rank_ll(HostBlock& block, const GpuTask& task) {
  const Signature& call = task.at.signature;
  const auto reduce = [&](std::span<const Vector> vectors) {
    return HostBlock::reduced(call.type(), call.op(), vectors);
  };
  const bool finished = algorithms::fixed_rank_ll<Ranks, IsWhole>(block, task, block.x(), reduce);
  algorithms::finish_share(block, task, block.x(), finished);
}

void run_zero_copy(HostBlock& block, const algorithms::ZeroCopyTask& zero_copy) {
  const Signature& call = zero_copy.task.at.signature;
  const auto reduce = [&](std::span<const Vector> vectors) {
    return HostBlock::reduced(call.type(), call.op(), vectors);
  };
  testing::run_offer(block, zero_copy, block.x(), reduce);
}

template <Protocol Way, int Steps>
void run_split_rms_norm(HostBlock& block, const NormTask& fused) {
  const HostNormMath math(block, fused.norm.type);
  protocol::with_most_ranks(fused.task.at.ranks(), [&](auto most) {
    algorithms::SplitRowCall<decltype(most)::value, Steps, HostBlock, HostNormMath>(
        block, fused, math, block.y(), block.x())
        .template run<Way>();
  });
}

void run_rms_norm(HostBlock& block, const NormTask& fused) {
  testing::run_whole_rows(block, fused, block.x());
}

void run_local_norm(HostBlock& block, const Payload& payload, const algorithms::LocalNorm& local) {
  const std::size_t bytes =
      local.inputs * sizeof(std::byte*) + local.outputs * sizeof(algorithms::NormResults);
  read_payload<std::byte>(block, payload, bytes - 1);
  testing::normalize_on_host(block, local.norm, rows_of(local, payload.start(), block.x()));
  end_local_share(block, local, payload.start(), block.x(),
                  divide_up(std::max<std::size_t>(local.rows, 1), local.block_rows));
}

void count_launch(HostBlock& block, const protocol::LaunchCount& replay) {
  if (block.x() == 0 && block.y() == 0) protocol::count_replay(block, replay);
}

void run_reductions(HostBlock& block, const Payload& payload, const gpu::Reductions& shape,
                    const std::size_t& share, const protocol::LaunchCount& replay) {
  using algorithms::Scalar;
  constexpr std::size_t word = sizeof(std::uint64_t);
  count_launch(block, replay);
  const std::size_t length_at =
      shape.ranks * sizeof(Scalar) + block.y() * (1 + shape.ranks + shape.outputs) * word;
  const ByteRange whole{0, read_payload<std::size_t>(block, payload, length_at)};
  const ByteRange part = whole.clip({block.x() * share, share});
  const auto buffer = [&](int i) {
    return read_payload<std::byte*>(block, payload, length_at + (1 + i) * word) + part.offset;
  };
  const auto operand = [&](int rank) {
    const auto scalar = read_payload<Scalar>(block, payload, rank * sizeof(Scalar));
    return protocol::RankOperand{buffer(rank), algorithms::read_scalar(shape.type, scalar)};
  };
  const auto output = [&](int i) { return buffer(shape.ranks + i); };
  block.reduce(shape.type, shape.op, shape.ranks, operand, shape.outputs, output, part.bytes);
}

void run_moves(HostBlock& block, const Payload& payload, const int& count, const std::size_t& share,
               const protocol::LaunchCount& replay) {
  count_launch(block, replay);
  const auto move = read_payload<ByteMove>(block, payload, block.x() % count * sizeof(ByteMove));
  const ByteRange part = ByteRange{0, move.bytes}.clip({block.x() / count * share, share});
  block.copy(1, part.bytes, [&](int) {
    return ByteMove{move.to + part.offset, move.from + part.offset, part.bytes};
  });
}

void run_nvls_test(HostBlock& block, const protocol::NvlsSum& job) { block.nvls_sum(job); }

void run_upload(HostBlock& block, const gpu::Upload& upload) {
  block.check(upload.to, sizeof upload.bytes);
  std::memcpy(upload.to, upload.bytes, sizeof upload.bytes);
}

void run_scan(HostBlock& block, const algorithms::InputScan& scan) {
  if (block.x() != 0) return;
  block.check(scan.run.data, scan.run.count * size_of(scan.run.type));
  block.write(*scan.found,
              std::max(block.read(*scan.found), numeric::find_non_finite({&scan.run, 1}).bits));
}

void run_digest(HostBlock& block, const numeric::DigestedBuffer& buffer,
                std::uint64_t* const& digests) {
  block.check(buffer.data, buffer.bytes);
  const std::size_t start = block.x() * buffer.block_bytes;
  block.write(digests[block.x()],
              digest_of(buffer, start, start + buffer.block_bytes, buffer.word_bytes));
}

/// One launch. Its blocks start in order, as the GPU has room for them.
class Grid {
 public:
  template <class... Arguments>
  Grid(const std::string& name, int gpu, dim3 blocks, int threads, void** arguments,
       void (*kernel)(HostBlock&, const Arguments&...))
      : name_(name.c_str()), gpu_(gpu), blocks_(blocks), threads_(threads) {
    const auto next = [&] { return *arguments++; };
    // Within braces, the arguments are read from left to right.
    const std::tuple<Arguments...> copies{*static_cast<const Arguments*>(next())...};
    body_ = [kernel, copies](HostBlock& block) {
      std::apply([&](const Arguments&... each) { kernel(block, each...); }, copies);
    };
  }

  /// Gives every resident thread a turn, and returns whether the kernel has ended.
  bool operator()() {
    int& resident = state().contexts[gpu_].resident_blocks;
    const int room = state().machine.multiprocessors * gpu::blocks_per_multiprocessor;
    for (; started_ < blocks_.x * blocks_.y && resident < room; ++resident) start_block();
    resident -= static_cast<int>(std::erase_if(running_, run_block));
    return started_ == blocks_.x * blocks_.y && running_.empty();
  }

 private:
  void start_block() {
    BlockState& block = *running_.emplace_back(std::make_shared<BlockState>(
        gpu_, name_, started_ % blocks_.x, started_ / blocks_.x, threads_));
    ++started_;
    for (int thread = 0; thread < threads_; ++thread) {
      block.fibres.push_back(Fibre::start([this, &block, thread] {
        HostBlock view(block, thread);
        body_(view);
      }));
    }
  }

  /// Returns whether the block has ended.
  static bool run_block(const std::shared_ptr<BlockState>& block) {
    for (bool has_passed_barrier = true; has_passed_barrier;) {
      const unsigned generation = block->barrier.generation;
      for (const std::shared_ptr<Fibre>& fibre : block->fibres) fibre->resume();
      std::erase_if(block->fibres, std::mem_fn(&Fibre::has_ended));
      has_passed_barrier = block->barrier.generation != generation;
    }
    if (block->fibres.empty()) note_progress();
    return block->fibres.empty();
  }

  const char* name_;
  int gpu_;
  dim3 blocks_;
  int threads_;
  std::function<void(HostBlock&)> body_;
  unsigned started_ = 0;
  std::vector<std::shared_ptr<BlockState>> running_;
};

}  // namespace

Step prepare_kernel(const std::string& name, int gpu, dim3 blocks, dim3 threads, void** arguments) {
  const auto grid = [&](auto* kernel, unsigned count) {
    return Grid(name, gpu, blocks, static_cast<int>(count), arguments, kernel);
  };
  if (name == "run_ll<false>") return grid(run_ll<false>, threads.x);
  if (name == "run_ll<true>") return grid(run_ll<true>, threads.x);
  const auto expect_compiled_for = [&](const GpuTask& task) {
    const int most = protocol::with_most_ranks(task.at.ranks(), [](int ranks) { return ranks; });
    const DataType type =
        task.kind() == CallKind::barrier ? DataType::float32 : task.at.signature.type();
    if (!name.ends_with(concat(")", static_cast<int>(type), ", ", most, ">")))
      report_misuse(concat(name, " is for another type or number of ranks than its task"));
    return most;
  };
  if (name.starts_with("run_fixed_rank_ll<")) {
    const int most = expect_compiled_for(*static_cast<const GpuTask*>(arguments[0]));
    const bool is_whole = name.starts_with("run_fixed_rank_ll<true");
    return protocol::with_most_ranks(most, [&]<int Most>(std::integral_constant<int, Most>) {
      return grid(is_whole ? run_fixed_rank_ll<Most, true> : run_fixed_rank_ll<Most, false>,
                  threads.x);
    });
  }
  if (name.starts_with("run_fixed_rank_parts<")) {
    return grid(name.ends_with(" 2>")   ? run_fixed_rank_parts<2>
                : name.ends_with(" 4>") ? run_fixed_rank_parts<4>
                                        : run_fixed_rank_parts<8>,
                threads.x);
  }
  if (name.starts_with("run_split_rms_norm<")) {
    expect_compiled_for(static_cast<const NormTask*>(arguments[0])->task);
    const auto is_for = [&](Protocol way, int steps) {
      return name.find(concat("Protocol)", static_cast<int>(way), ", ", steps, ",")) !=
             std::string::npos;
    };
    return grid(is_for(Protocol::ll, 1)       ? run_split_rms_norm<Protocol::ll, 1>
                : is_for(Protocol::simple, 1) ? run_split_rms_norm<Protocol::simple, 1>
                : is_for(Protocol::simple, 2) ? run_split_rms_norm<Protocol::simple, 2>
                : is_for(Protocol::direct, 1) ? run_split_rms_norm<Protocol::direct, 1>
                                              : run_split_rms_norm<Protocol::direct, 2>,
                threads.x);
  }
  if (name == "run_ready_mark") return grid(protocol::log_ready<HostBlock>, threads.x);
  if (name == "run_stamp") return grid(algorithms::post_stamp<HostBlock>, threads.x);
  if (name == "run_report_scan") return grid(algorithms::report_scan<HostBlock>, threads.x);
  if (threads.x != gpu::block_threads) report_misuse(concat(name, " needs a whole block"));
  if (name == "run_generic") return grid(run_generic<Payload>, few_threads);
  if (name == "run_multihost") return grid(run_generic<gpu::MultihostPayload>, few_threads);
  if (name == "run_mixed") return grid(run_generic<gpu::MultihostPayload, true>, few_threads);
  if (name == "run_parts") return grid(run_parts, few_threads);
  if (name == "run_push") return grid(run_push, 1);
  if (name == "run_zero_copy") {
    const auto loop = static_cast<const algorithms::ZeroCopyTask*>(arguments[0])->loop;
    return grid(run_zero_copy,
                loop == algorithms::ZeroCopyLoop::sum_whole ? threads.x : few_threads);
  }
  if (name == "run_direct_rms_norm<false>") return grid(run_rms_norm, threads.x);
  if (name == "run_direct_rms_norm<true>" || name == "run_rms_norm")
    return grid(run_rms_norm, few_threads);
  if (name == "run_local_norm") return grid(run_local_norm, 1);
  if (name == "run_reductions") return grid(run_reductions, 1);
  if (name == "run_moves") return grid(run_moves, 1);
  if (name == "run_nvls_test") return grid(run_nvls_test, 1);
  if (name == "run_scan") return grid(run_scan, 1);
  if (name == "run_hold_scanned")
    return grid(algorithms::hold_scanned_call<HostBlock>, few_threads);
  if (name == "run_digest") return grid(run_digest, 1);
  if (name == "run_upload") return grid(run_upload, 1);
  report_misuse(concat("the fake lacks the kernel ", name));
}

}  // namespace allfold::fake
