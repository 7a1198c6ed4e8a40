#include "gpu/ranks.hpp"

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <chrono>
#include <csignal>
#include <cstdlib>
#include <string>
#include <thread>

#include "util/text.hpp"

namespace allfold::testing {
namespace {

constexpr const char* process_variable = "GPU_TEST_PROCESS";
constexpr const char* id_variable = "GPU_TEST_ID";
constexpr unsigned process_deadline_seconds = 100;
/// Far below the communicators' timeout, so a failure was noticed and not waited out.
constexpr std::chrono::seconds promptly{5};

using Body = std::function<void(Communicator&)>;

void run_threads(const Crowd& crowd, int process, const UniqueId& id, const Body& body) {
  std::vector<std::jthread> threads;
  threads.reserve(crowd.threads);
  for (int thread = 0; thread < crowd.threads; ++thread) {
    threads.emplace_back([&, rank = process * crowd.threads + thread] {
      try {
        EXPECT_CUDA(cudaSetDevice(0));
        Options options = gpu_options();
        if (crowd.own_gpus) options.device = Device::cuda(rank);
        Communicator comm(crowd.ranks(), rank, id, options);
        body(comm);
      } catch (const Error& error) {
        ADD_FAILURE() << "rank " << rank << ": " << error.what();
      }
    });
  }
}

pid_t start_process(int process, const UniqueId& id) {
  const Variable number(process_variable, std::to_string(process).c_str());
  const Variable hex(id_variable, id.hex().c_str());
  const pid_t pid = fork();
  if (pid != 0) return pid;
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  alarm(process_deadline_seconds);
  exec_current_test();
}

std::vector<std::size_t> counts_of(const std::vector<Extent>& extents) {
  std::vector<std::size_t> counts;
  counts.reserve(extents.size());
  for (const Extent& extent : extents) counts.push_back(extent.count);
  return counts;
}

ReduceOp operator_of(const Part& part, const Call& call) {
  if (call.op != Op::premul_sum) return call.op;
  return call.scalar_address != nullptr ? ReduceOp::premul_sum_at(call.scalar_address)
                                        : ReduceOp::premul_sum(part.rank + 2);
}

void make_fused_call(Communicator& comm, const Call& call, cudaStream_t stream) {
  const FusedNorm& fused = *call.norm;
  RmsNorm norm{.weight = {fused.weight, fused.row_length, call.type},
               .eps = fused.eps,
               .weight_offset = fused.weight_offset};
  if (fused.has_residual) norm.residual = {fused.residual, call.count, call.type};
  if (fused.quantization == Quantization::scale_given) norm.scale = double{fused.scale};
  if (fused.scale_address != nullptr) norm.scale = ConstBuffer{fused.scale_address, 1};
  if (fused.row_scales != nullptr) norm.row_scales = {fused.row_scales, fused.rows};
  comm.all_reduce_rms_norm(
      {call.input, call.count, call.type},
      {call.output, call.count, fused.is_quantized() ? DataType::float8_e4m3 : call.type}, norm,
      stream);
}

}  // namespace

Options gpu_options(Choice forced) {
  return {.device = Device::cuda(0),
          .timeout = std::chrono::seconds{15},
          .algorithm = forced.algorithm,
          .protocol = forced.protocol};
}

void on_ranks(const Crowd& crowd, const Body& body) {
  if (crowd.processes == 0) return run_threads(crowd, 0, UniqueId::generate_local(), body);
  if (const char* process = std::getenv(process_variable)) {
    run_threads(crowd, std::stoi(process), UniqueId::from_hex(std::getenv(id_variable)), body);
    std::exit(::testing::Test::HasFailure() ? 1 : 0);
  }
  const UniqueId id = UniqueId::generate_local();
  std::vector<pid_t> pids(crowd.processes);
  for (int process = 0; process < crowd.processes; ++process)
    pids[process] = start_process(process, id);
  for (int process = 0; process < crowd.processes; ++process) {
    int status = -1;
    waitpid(pids[process], &status, 0);
    EXPECT_EQ(status, process == crowd.victim ? SIGKILL : 0) << "process " << process;
  }
}

void exec_current_test() {
  const ::testing::TestInfo& test = *::testing::UnitTest::GetInstance()->current_test_info();
  const std::string filter = concat("--gtest_filter=", test.test_suite_name(), ".", test.name());
  // In a sharded run, the new process would otherwise find that its one test is another shard's.
  const Variable shards("GTEST_TOTAL_SHARDS", "1");
  const Variable shard("GTEST_SHARD_INDEX", "0");
  execl("/proc/self/exe", "gpu_test", filter.c_str(), "--gtest_brief=1", nullptr);
  _exit(127);
}

Graph::Graph(cudaStream_t stream, const std::function<void()>& calls) : stream_(stream) {
  cudaGraph_t graph = nullptr;
  EXPECT_CUDA(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal));
  calls();
  EXPECT_CUDA(cudaStreamEndCapture(stream, &graph));
  EXPECT_CUDA(cudaGraphGetNodes(graph, nullptr, &nodes_));
  EXPECT_CUDA(cudaGraphInstantiate(&graph_, graph, 0));
  EXPECT_CUDA(cudaGraphDestroy(graph));
}

void make_call(Communicator& comm, const Part& part, std::byte* base, cudaStream_t stream) {
  const Call call = part.calls_at(base)[0];
  const ConstBuffer send{call.input, part.input.count, call.type};
  const Buffer recv{call.output, part.output.count, call.type};
  if (call.norm) return make_fused_call(comm, call, stream);
  const ReduceOp op = operator_of(part, call);
  const UnevenPieces uneven = call.uneven ? *call.uneven : UnevenPieces{};
  const std::vector<std::size_t> sent = counts_of(uneven.input);
  const std::vector<std::size_t> received = counts_of(uneven.output);
  switch (call.kind) {
    case CallKind::all_reduce: return comm.all_reduce(send, recv, op, stream);
    case CallKind::reduce: return comm.reduce(send, recv, op, call.root, stream);
    case CallKind::reduce_scatter: return comm.reduce_scatter(send, recv, op, stream);
    case CallKind::reduce_scatter_uneven:
      return comm.reduce_scatter(send, {sent}, recv, op, stream);
    case CallKind::all_gather: return comm.all_gather(send, recv, stream);
    case CallKind::all_gather_uneven: return comm.all_gather(send, recv, {received}, stream);
    case CallKind::gather: return comm.gather(send, recv, call.root, stream);
    case CallKind::scatter: return comm.scatter(send, recv, call.root, stream);
    case CallKind::broadcast: return comm.broadcast(send, recv, call.root, stream);
    case CallKind::all_to_all: return comm.all_to_all(send, recv, stream);
    case CallKind::all_to_all_uneven:
      return comm.all_to_all(send, {sent}, recv, {received}, stream);
    case CallKind::barrier: return comm.barrier(stream);
    default:
      group([&] {
        comm.send(send, call.peer, stream);
        comm.recv(recv, part.source, stream);
      });
  }
}

Communicator on_host(Communicator& comm) { return comm.split(0, 0, {.device = Device::cpu()}); }

void expect_failure(Communicator& comm, ErrorKind kind, const std::vector<int>& ranks,
                    const std::string& words, const std::function<void()>& calls) {
  const auto start = std::chrono::steady_clock::now();
  try {
    calls();
    comm.synchronize();
    ADD_FAILURE() << "rank " << comm.rank() << " succeeded, and should have said: " << words;
  } catch (const Error& error) {
    EXPECT_EQ(error.kind(), kind) << error.what();
    EXPECT_EQ(error.ranks(), ranks) << error.what();
    EXPECT_NE(std::string{error.what()}.find(words), std::string::npos) << error.what();
  }
  EXPECT_LT(std::chrono::steady_clock::now() - start, promptly);
}

std::size_t free_bytes() {
  std::size_t available = 0;
  std::size_t total = 0;
  EXPECT_CUDA(cudaMemGetInfo(&available, &total));
  return available;
}

void expect_working(Communicator& comm, std::size_t count) {
  const OwnStream stream;
  const OnDevice values(std::vector<int>(count, comm.rank() + 1), stream.get());
  comm.all_reduce(values, Op::sum, stream.get());
  comm.synchronize();
  EXPECT_TRUE(values.read() == std::vector<int>(count, comm.size() * (comm.size() + 1) / 2));
}

}  // namespace allfold::testing
