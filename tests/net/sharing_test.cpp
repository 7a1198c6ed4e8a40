// A process's communicators share its threads, connections and files, and yet fail one by one.
#include <unistd.h>

#include <csignal>
#include <filesystem>
#include <numeric>

#include "allfold/system.hpp"
#include "health/gossip_thread.hpp"
#include "net/hosts.hpp"
#include "support/exercises.hpp"

namespace allfold::test {
namespace {

std::ptrdiff_t count_entries(const char* folder) {
  return std::distance(std::filesystem::directory_iterator(folder), {});
}
std::ptrdiff_t open_descriptors() { return count_entries("/proc/self/fd"); }
std::ptrdiff_t running_threads() { return count_entries("/proc/self/task"); }

std::vector<Communicator> copies_of(Communicator& comm, int count) {
  std::vector<Communicator> copies;
  copies.reserve(count);
  for (int copy = 0; copy < count; ++copy) copies.push_back(comm.split(0, comm.rank()));
  return copies;
}

/// Blocking and non-blocking, between all pairs.
void use(Communicator& comm) {
  std::vector<int> data(comm.size(), comm.rank());
  async([&] { comm.all_to_all(data, data); }).wait();
  for (int rank = 0; rank < comm.size(); ++rank) EXPECT_EQ(data[rank], rank);
  exercise_all_reduce(comm, {10});
}

std::vector<int> counting(std::size_t count, int first) {
  std::vector<int> data(count);
  std::iota(data.begin(), data.end(), first);
  return data;
}

TEST_F(ProcessesAcrossHosts, MoreCommunicatorsTakeNoMoreDescriptorsOrThreads) {
  for (const Layout layout : {"aab", "aaa"}) {
    on_hosts(layout, [](Communicator& comm) {
      use(comm);
      comm.barrier();
      const std::ptrdiff_t descriptors = open_descriptors();
      const std::ptrdiff_t threads = running_threads();
      std::vector<Communicator> copies = copies_of(comm, 20);
      for (Communicator& copy : copies) use(copy);
      wait_until([&] { return open_descriptors() <= descriptors && running_threads() <= threads; });
      const auto is_copy = [&](const JobStatus& job) {
        return job.group == "world/0" && std::ssize(job.ranks) == comm.size() &&
               job.ranks[comm.rank()].pid == getpid();
      };
      EXPECT_EQ(std::ranges::count_if(live_jobs(), is_copy), 20);
      comm.barrier();
    });
  }
}

TEST_F(ProcessesAcrossHosts, AForkedChildDoesNotKeepADeadRanksConnectionOpen) {
  const auto has_forked = shared<std::atomic<bool>>();
  const auto is_named = shared<std::atomic<bool>>();
  const auto has_child_ended = shared<std::atomic<bool>>();
  std::vector<Child> ranks = start_on_hosts("ab", [&](Communicator& comm) {
    std::vector<Communicator> unused = copies_of(comm, 1);
    use(comm);
    comm.barrier();
    if (comm.rank() == 0) {
      std::vector<int> data(1);
      for (Communicator* each : {unused.data(), &comm})
        expect_error<PeerLostError>([&] { each->recv(data, 1); }, {"rank 1 died"});
      EXPECT_FALSE(has_child_ended->load());
      *is_named = true;
    } else if (fork() == 0) {
      *has_forked = true;
      for (int nap = 0; nap < 800 && !is_named->load(); ++nap) sleep_for(0.01);
      *has_child_ended = true;
      _exit(0);
    } else {
      sleep_for(60);
    }
  });
  wait_until([&] { return has_forked->load(); });
  ranks[1].signal(SIGKILL);
  join_all(ranks, {1});
}

TEST_F(ProcessesAcrossHosts, TheLastCommunicatorTakesAllThatWasSharedWithIt) {
  const auto ids = shared<std::array<UniqueId, 2>>();
  const auto posted = shared<std::atomic<int>>();
  std::vector<Child> ranks;
  ranks.reserve(2);
  for (int rank = 0; rank < 2; ++rank) {
    ranks.emplace_back([&] {
      std::array<std::ptrdiff_t, 2> descriptors{};
      std::array<std::ptrdiff_t, 2> threads{};
      // UCX keeps some of what the first round makes it open.
      for (const int round : {0, 1}) {
        if (rank == 0) (*ids)[round] = UniqueId::generate();
        if (rank == 0) ++*posted;
        wait_until([&] { return *posted > round; });
        {
          Communicator comm = join("ab", rank, (*ids)[round]);
          for (Communicator& copy : copies_of(comm, 1 + 3 * round)) use(copy);
        }
        descriptors[round] = open_descriptors();
        threads[round] = running_threads();
      }
      EXPECT_EQ(descriptors[1], descriptors[0]);
      wait_until([&] { return running_threads() <= threads[0]; });
      for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
        std::error_code ignored;
        const std::string file = std::filesystem::read_symlink(entry, ignored);
        EXPECT_EQ(file.find("allfold-"), file.npos) << file;
      }
    });
  }
  join_all(ranks);
}

TEST_F(AcrossHosts, ThreadsRunCommunicatorsSideBySideWhileOthersFail) {
  on_hosts("aab", [](Communicator& comm) {
    std::vector<Communicator> copies = copies_of(comm, 6);
    in_parallel(3, [&](int thread) {
      if (thread < 2) {
        for (unsigned iteration = 0; iteration < 30; ++iteration)
          exercise_all_reduce(copies[thread], {iteration % 3 == 0 ? 200'000U : 7U, iteration});
        return;
      }
      std::vector<float> data(1'000'000 + comm.rank() / 2);
      expect_error<MismatchError>([&] { copies[2].all_reduce(data, Op::sum); });
      if (comm.rank() == 2) copies[3].abort();
      expect_error<AbortedError>([&] { copies[3].all_reduce(data, Op::sum); });
      Communicator shrunk = copies[3].shrink({}, {}, {.check_retry = false});
      use(shrunk);
      if (comm.rank() == 2) return copies[4].destroy();
      expect_error<PeerLostError>([&] { copies[4].barrier(); }, {"rank 2"});
    });
    use(copies[5]);
    use(comm);
  });
}

// The receiver is stopped. One send is cut short in a full socket, the next while it connects, and
// a third while it waits for its turn.
TEST_F(ProcessesAcrossHosts, AnAbortedSendCostsItsNeighboursNoMessage) {
  const auto step = shared<std::atomic<int>>();
  const auto aborted = shared<std::array<std::atomic<bool>, 16>>();
  std::vector<Child> ranks = start_on_hosts("ab", [&](Communicator& comm) {
    std::vector<Communicator> copies = copies_of(comm, aborted->size());
    use(comm);
    constexpr std::size_t count = 256 << 10;
    if (comm.rank() == 1) {
      ++*step;
      wait_until([&] { return *step == 4; });
      for (int copy = 0; copy < std::ssize(copies); ++copy) {
        std::vector<int> data(count);
        if ((*aborted)[copy]) {
          expect_error<AbortedError>([&] { copies[copy].recv(data, 0); });
          EXPECT_EQ(std::ranges::count(data, -1), 0);
        } else {
          copies[copy].recv(data, 0);
          EXPECT_TRUE(data == counting(count, copy)) << copy;
        }
      }
      return use(comm);
    }
    ++*step;
    wait_until([&] { return *step == 3; });
    std::vector<std::vector<int>> buffers;
    std::vector<Request> sends;
    buffers.reserve(copies.size());
    sends.reserve(copies.size());
    for (int copy = 0; copy < std::ssize(copies); ++copy) {
      const std::vector<int>& data = buffers.emplace_back(counting(count, copy));
      sends.push_back(async([&] { copies[copy].send(data, 1); }));
      const bool has_room = copy == 0 || sends[copy - 1].done();
      static_cast<void>(sends.back().wait_for(Seconds{has_room ? 0.3 : 0.01}));
    }
    const auto first = std::ranges::find_if_not(sends, &Request::done) - sends.begin();
    for (const auto copy : {first, first + 1, first + 3}) {
      copies.at(copy).abort();
      expect_error<AbortedError>([&] { sends[copy].wait(); });
      std::ranges::fill(buffers[copy], -1);
      (*aborted)[copy] = true;
    }
    ++*step;
    for (int copy = 0; copy < std::ssize(copies); ++copy) {
      if (!(*aborted)[copy]) sends[copy].wait();
    }
    use(comm);
  });
  wait_until([&] { return *step == 2; });
  ranks[1].signal(SIGSTOP);
  ++*step;
  wait_until([&] { return *step == 4; });
  ranks[1].signal(SIGCONT);
  join_all(ranks);
}

TEST_F(ProcessesAcrossHosts, ADeathIsNamedInEveryIdleCommunicator) {
  for (const Layout layout : {"abb", "aaa"}) {
    std::vector<Child> ranks = start_on_hosts(layout, [](Communicator& comm) {
      std::vector<Communicator> copies = copies_of(comm, 8);
      // Its process keeps a connection that the dead rank's must not be taken for.
      Communicator others = comm.split(comm.rank() == 2 ? Communicator::no_color : 0, 0);
      if (others) use(others);
      use(comm);
      std::array data{comm.rank()};
      if (comm.rank() == 2) {
        for (Communicator& copy : copies) copy.send(data, 0);
        raise(SIGKILL);
      }
      for (Communicator& copy : copies) {
        wait_until([&] { return !copy.lost_ranks().empty(); });
        if (comm.rank() == 0) copy.recv(data, 2);
        EXPECT_EQ(data[0], comm.rank() == 0 ? 2 : 1);
        expect_error<PeerLostError>([&] { copy.recv(data, 2); }, {"rank 2 died"});
      }
      use(others);
    });
    join_all(ranks, {2});
  }
}

struct QuietClient final : health::GossipClient {
  using GossipClient::GossipClient;
  bool step(health::GossipLock& /*lock*/) noexcept override { return false; }
};

TEST_F(ProcessesAcrossHosts, AConnectionForOneCommunicatorOpensNoLinkToAnother) {
  Child process([] {
    using namespace health;
    GossipThread& thread = GossipThread::get();
    const std::uint16_t port = thread.hold(true);
    QuietClient client(UniqueId::generate_local(), 0, Seconds{10});
    GossipLock lock = thread.lock();
    thread.add(client);
    lock.unlock();

    const UniqueId listener = id_of_listener(GossipThread::listener(true));
    bootstrap::Connector connector(listener, bootstrap::hello_of(listener, 1, 0),
                                   {bootstrap::loopback}, port, Seconds{10});
    std::optional<bootstrap::Connection> connection;
    wait_until([&] { return (connection = connector.advance()).has_value(); });
    const auto answer = [&] {
      std::optional<GossipFrame> frame;
      wait_until([&] {
        frame = connection->receive_as<GossipFrame>();
        return frame && !std::holds_alternative<Acknowledgement>(*frame);
      });
      return *frame;
    };
    const std::uint64_t challenge = std::get<bootstrap::Challenge>(answer()).nonce;
    std::uint64_t link = 0;
    const auto is_admitted = [&](const UniqueId& id, std::uint64_t nonce) {
      const bootstrap::Digest proof = request_proof(id, ++link, 1, nonce);
      connection->send_frame(bootstrap::encode(
          GossipFrame{LinkRequest{link, name_of_client(client.id), proof, 7, 1}}));
      return std::holds_alternative<LinkAdmission>(answer());
    };
    EXPECT_TRUE(is_admitted(client.id, challenge));
    EXPECT_FALSE(is_admitted(UniqueId::generate_local(), challenge));
    EXPECT_FALSE(is_admitted(client.id, challenge + 1));

    lock.lock();
    EXPECT_EQ(client.admitted.size(), 1U);
    thread.remove(client, lock);
    client.admitted.clear();
    lock.unlock();
    thread.release(true);
  });
  EXPECT_EQ(process.join(), 0);
}

}  // namespace
}  // namespace allfold::test
