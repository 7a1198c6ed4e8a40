// The hooks that a back end gets before and after each call.
#include "support/internals.hpp"
#include "support/ranks.hpp"
#include "util/text.hpp"

namespace allfold::test {
namespace {

using Log = std::vector<std::string>;

/// Moves no data, and logs what it is asked to do. The tests tell calls apart by their counts.
class LoggingBackend final : public Backend {
 public:
  LoggingBackend(BackendKind kind, Log& log) : Backend(kind), log_(log) {}

  void begin_call(Call& call) override {
    EXPECT_EQ(call.number, 0U);
    log_.push_back(concat("begin ", call.count));
    on_begin(call);
  }
  void end_call(const Call& call, bool throws) noexcept override {
    log_.push_back(concat(throws ? "throw " : "end ", call.count));
  }
  void run(const Call& call) override {
    log_.push_back(concat("run ", call.count, " as call ", call.number));
    on_run();
  }
  void run_group(std::span<const Submission> calls) override {
    for (const Submission& submission : calls) run(*submission.call);
  }
  std::shared_ptr<Completion> start_group(std::span<const Submission> calls) override {
    run_group(calls);
    return background = std::make_shared<Completion>(1);
  }
  void drain() override { on_drain(); }

  void check_buffer(const char*, const void*, std::size_t, const Stream*) override {}
  [[nodiscard]] Choice last_choice() const override { return {}; }
  void notice_failure() noexcept override {}
  void split(const health::SplitRequest&) override {}
  void shrink(const health::ShrinkRequest&) override {}

  std::function<void(const Call&)> on_begin = [](const Call&) {};
  std::function<void()> on_run = [] {};
  std::function<void()> on_drain = [] {};
  std::shared_ptr<Completion> background;

 private:
  Log& log_;
};

class Hooks : public testing::Test {
 protected:
  LoggingBackend& install(Communicator& on, BackendKind kind) {
    auto made = std::make_unique<LoggingBackend>(kind, log);
    LoggingBackend& result = *made;
    backend_slot(state_of(on)) = std::move(made);
    return result;
  }
  void sum(Communicator& on, std::size_t count) {
    on.all_reduce(std::span{values}.first(count), Op::sum);
  }
  void sum_1_and_2() {
    sum(comm, 1);
    sum(comm, 2);
  }
  void expect_log(const Log& expected) { EXPECT_EQ(std::exchange(log, {}), expected); }

  Log log;
  std::array<float, 8> values{};
  Communicator comm{1, 0, UniqueId::generate_local(), cpu()};
  LoggingBackend& backend = install(comm, BackendKind::cpu);
};

TEST_F(Hooks, SurroundALoneCall) {
  sum_1_and_2();
  expect_log({"begin 1", "run 1 as call 1", "end 1", "begin 2", "run 2 as call 2", "end 2"});
}

TEST_F(Hooks, SurroundAGroupWhenItEnds) {
  group([&] {
    sum_1_and_2();
    expect_log({});
  });
  expect_log({"begin 1", "begin 2", "run 1 as call 1", "run 2 as call 2", "end 1", "end 2"});
}

TEST_F(Hooks, DoNotWaitForANonBlockingCall) {
  group_start();
  sum(comm, 1);
  const Request request = group_end_async();
  EXPECT_FALSE(request.done());
  backend.background->finish_part(nullptr);
  request.wait();
  expect_log({"begin 1", "run 1 as call 1", "end 1"});
}

TEST_F(Hooks, DoNotSeeInvalidOrDiscardedCalls) {
  expect_error<InvalidArgumentError>([&] { comm.send(values, 1); });
  group_start();
  sum(comm, 1);
  group_discard();
  expect_log({});
}

TEST_F(Hooks, CanRefuseACallWithAnyError) {
  backend.on_begin = [](const Call& call) {
    if (call.count == 1) throw CudaError("bad stream");
  };
  expect_error<CudaError>([&] { sum(comm, 1); });
  sum(comm, 2);
  expect_log({"begin 1", "throw 1", "begin 2", "run 2 as call 1", "end 2"});
}

TEST_F(Hooks, CanRefuseAWholeGroup) {
  backend.on_begin = [](const Call& call) {
    if (call.count == 1) throw UsageError("captured");
  };
  expect_error<UsageError>([&] { group([&] { sum_1_and_2(); }); });
  expect_log({"begin 1", "begin 2", "throw 1", "throw 2"});
  sum(comm, 3);
  expect_log({"begin 3", "run 3 as call 1", "end 3"});
}

TEST_F(Hooks, SurroundCallsThatTheBackEndRefuses) {
  backend.on_run = [] { throw UsageError("not now"); };
  expect_error<UsageError>([&] { sum(comm, 1); });
  expect_log({"begin 1", "run 1 as call 1", "throw 1"});
  expect_error<UsageError>([&] { group([&] { sum_1_and_2(); }); });
  expect_log({"begin 1", "begin 2", "run 1 as call 1", "throw 1", "throw 2"});
  backend.on_run = [] {};
  sum(comm, 3);
  expect_log({"begin 3", "run 3 as call 1", "end 3"});
}

TEST_F(Hooks, SurroundACallThatFailsAndThoseAfterIt) {
  backend.on_run = [] { throw ResourceError("no memory"); };
  expect_error<ResourceError>([&] { sum(comm, 1); });
  expect_log({"begin 1", "run 1 as call 1", "throw 1"});
  backend.on_begin = [](const Call&) { throw UsageError("captured"); };
  expect_error<ResourceError>([&] { sum(comm, 2); });
  expect_log({"begin 2", "throw 2"});
}

TEST_F(Hooks, SurroundAGroupWhoseCommunicatorFailsBeforeItEnds) {
  group_start();
  sum_1_and_2();
  comm.abort();
  expect_error<AbortedError>(group_end);
  expect_log({"begin 1", "begin 2", "throw 1", "throw 2"});
}

TEST_F(Hooks, SurroundAGroupOnTwoKindsOfBackEndThatIsInterruptedWhileItStops) {
  Communicator other(1, 0, UniqueId::generate_local(), cpu());
  install(other, BackendKind::cpu_across_hosts).on_run = [] { throw ResourceError("no memory"); };
  backend.on_drain = [] { throw std::runtime_error("interrupt"); };
  group_start();
  sum(comm, 1);
  sum(other, 2);
  EXPECT_THROW(group_end(), std::runtime_error);
  expect_log({"begin 1", "begin 2", "run 1 as call 1", "run 2 as call 1", "throw 1", "throw 2"});
  EXPECT_TRUE(comm.error());
}

}  // namespace
}  // namespace allfold::test
