// What only the fake can show of ranks on several hosts, beside the suite of gpu/hosts.hpp.
#include <deque>

#include "fake_cuda/fake.hpp"
#include "gpu/device/protocol/wait_log.hpp"
#include "gpu/hosts.hpp"

namespace allfold::testing {
namespace {

TEST_P(GpusAcrossHosts, StreamsWaitInPlaceOfKernelsOnlyIfTimeSliced) {
  on_hosts({"aab"}, [](Communicator& comm) {
    const OwnStream stream;
    const InPlaceSums sums(comm, 100'000, 1, stream.get());
    const OnDevice values(std::vector<int>(1000), stream.get());
    const auto expect_waits = [&](const std::function<void()>& calls) {
      const int before = fake::calls_of("cuStreamWaitValue32_v2");
      calls();
      EXPECT_EQ(fake::calls_of("cuStreamWaitValue32_v2") > before, is_time_sliced());
      comm.synchronize();
    };
    expect_waits([&] { sums.call(comm); });
    expect_waits([&] { comm.barrier(stream.get()); });
    if (comm.rank() == 1) expect_waits([&] { comm.send(values, 2, stream.get()); });
    if (comm.rank() == 2) expect_waits([&] { comm.recv(values, 1, stream.get()); });
  });
}

TEST_P(GpusAcrossHosts, ScratchMemoryIsBounded) {
  on_hosts({.layout = "aab", .multiprocessors = 132}, [](Communicator& comm) {
    EXPECT_LT(comm.gpu_memory_bytes(), 128 * mib);
    // That is all there is: a rank maps its own and that of its host's other ranks.
    EXPECT_LE(fake::mapped_bytes() - sizeof(protocol::WaitLogHead),
              (comm.rank() == 2 ? 1 : 2) * comm.gpu_memory_bytes());
    const std::size_t pinned = fake::pinned_bytes();
    EXPECT_GT(pinned, mib);
    EXPECT_LT(pinned, 128 * mib);
    expect_working(comm, 2 * mib);
    EXPECT_EQ(fake::pinned_bytes(), pinned);
  });
}

/// On a real GPU that depends on how streams share hardware queues.
TEST_P(GpusAcrossHosts, CommunicatorsOnSeparateStreamsNeedNoCommonOrder) {
  on_hosts({"aab"}, [](Communicator& comm) {
    std::array comms{twin_of(comm), twin_of(comm)};
    const std::array<OwnStream, 2> streams;
    std::deque<InPlaceSums> sums;
    for (const OwnStream& stream : streams) sums.emplace_back(comm, 100'000, 1, stream.get());
    for (const int index : {comm.rank() % 2, 1 - comm.rank() % 2}) sums[index].call(comms[index]);
    for (const InPlaceSums& each : sums) EXPECT_EQ(each.content(), InPlaceSums::Content::sum);
  });
}

TEST_P(GpusAcrossHosts, GroupsHaveMorePeersThanMessageSlots) {
  constexpr int peers = 17;
  const Cluster cluster{
      .layout = "a" + std::string(peers, 'b'), .threads = 9, .multiprocessors = peers};
  on_hosts(cluster, [](Communicator& comm) {
    const OwnStream stream;
    const OnDevice own(std::vector{comm.rank()}, stream.get());
    const OnDevice received(std::vector<int>(1 + peers, -1), stream.get());
    std::vector<int> expected(1 + peers, -1);
    const IssuedCalls calls(true, stream.get(), [&] {
      group([&] {
        for (int peer = 0; peer <= peers; ++peer) {
          if ((peer == 0) == (comm.rank() == 0)) continue;
          comm.send(own, peer, stream.get());
          comm.recv({received.data() + peer, 1}, peer, stream.get());
          expected[peer] = peer;
        }
      });
    });
    comm.synchronize();
    meet();
    EXPECT_EQ(received.read(), expected);
  });
}

TEST_P(GpusAcrossHosts, ARankThatCannotResumeIsNamed) {
  on_hosts({"abb"}, [](Communicator& comm) {
    comm.suspend();
    fake::refuse_call(comm.rank() == 2 ? 1 : 0);
    const Error error =
        test::expect_error<ResourceError>([&] { comm.resume(); }, {"rank 2 could not allocate"});
    EXPECT_EQ(error.ranks(), std::vector{2});
    EXPECT_EQ(fake::mapped_bytes(), sizeof(protocol::WaitLogHead));
    comm.resume();
    expect_working(comm);
  });
}

}  // namespace
}  // namespace allfold::testing
