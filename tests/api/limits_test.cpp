// Numbers beyond their limits, and calls that run out of memory, get typed errors.
#include <limits>

#include "core/tuning.hpp"
#include "cpu/arena.hpp"
#include "support/address_space.hpp"
#include "support/ranks.hpp"

namespace allfold::test {
namespace {

constexpr std::size_t two_to_the(unsigned power) { return std::size_t{1} << power; }

TEST(Limits, ACountThatNoMemoryBacksIsRefused) {
  Communicator comm(1, 0, UniqueId::generate_local(), cpu());
  std::array<double, 1> from{1};
  std::array<double, 1> to{};
  const std::vector<std::pair<std::size_t, const char*>> counts{
      {two_to_the(31), "this process has no 16 GiB"},
      {two_to_the(44) + 1, "the limit is 128 TiB"},
      {two_to_the(61) + 1, "the limit is 128 TiB"},
      {std::numeric_limits<std::size_t>::max(), "the limit is 128 TiB"}};
  for (const auto& each : counts) {
    const Buffer lie{from.data(), each.first};
    expect_error<InvalidArgumentError>([&] { comm.all_reduce(lie, Op::sum); }, {each.second});
    expect_error<InvalidArgumentError>([&] { comm.recv(lie, 0); }, {each.second});
  }
  for (const unsigned power : {34, 63})
    EXPECT_THROW(copy(to.data(), from.data(), two_to_the(power)), InvalidArgumentError);
  comm.all_reduce(from, to, Op::sum);
  EXPECT_EQ(to[0], 1);
}

TEST(Limits, VariablesNameTheirs) {
  const std::vector<std::tuple<const char*, std::string, const char*>> cases{
      {"ALLFOLD_GPU_BLOCKS", "2147483647", "from 0 to 65536"},
      {"ALLFOLD_FAILURE_GRACE", "86401", "up to 86400"},
      {"ALLFOLD_SIZE", "4097", "from 1 to 4096"},
      {"ALLFOLD_RANK", "9223372036854775808", "from 0 to 4095"},
      {"ALLFOLD_HOST_ID", std::string(4097, 'h'), "more than 4096 bytes"}};
  for (const auto& [name, value, limit] : cases) {
    const ScopedVariable variable(name, value);
    expect_error<InvalidArgumentError>([] { Communicator::create_all(1, cpu()); }, {name, limit});
  }
}

TEST(Limits, AnEndlessTimeoutWorks) {
  for (const double timeout : {1e10, 1e308, std::numeric_limits<double>::infinity()}) {
    on_threads(
        2,
        [](Communicator& comm) {
          if (comm.rank() == 1) sleep_for(0.05);
          comm.split(0, 0).barrier();
          comm.shrink().barrier();
        },
        cpu(timeout));
  }
}

TEST(Limits, TheLongestTuningFileIsReadToItsLastLine) {
  std::string text;
  while (text.size() < two_to_the(20) - 100) text += "\r\n";
  const Tuning tuning = Tuning::parse(text + "format = 1\r\n[cpu]\r\nll_up_to = 1K");
  EXPECT_EQ(tuning.select(Medium::cpu, 2).ll_up_to, Threshold{1024});
}

#if !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)

TEST(Limits, AGroupThatOutgrowsMemoryIsRefusedAndLeavesTheCommunicatorUsable) {
  Child starved([] {
    Communicator comm(1, 0, UniqueId::generate_local(), cpu());
    limit_address_space(two_to_the(26));
    expect_error<ResourceError>(
        [&] {
          group([&] {
            for (;;) comm.barrier();
          });
        },
        {"out of memory"});
    comm.barrier();
  });
  EXPECT_EQ(starved.join(), 0);
}

TEST(Limits, AGroupThatCannotRunForLackOfMemoryFailsItsCommunicator) {
  Child starved([] {
    Communicator comm(1, 0, UniqueId::generate_local(), cpu());
    group_start();
    for (int i = 0; i < 2'000'000; ++i) comm.barrier();
    limit_address_space(two_to_the(20));
    EXPECT_THROW(group_end(), ResourceError);
    EXPECT_THROW(comm.barrier(), ResourceError);
  });
  EXPECT_EQ(starved.join(), 0);
}

TEST(Limits, ARefusedAllocationCostsThePeersNothing) {
  on_processes(2, [](Communicator& comm) {
    limit_address_space(two_to_the(28));
    EXPECT_THROW(static_cast<void>(allocate(two_to_the(29), Device::cpu())), ResourceError);
    constexpr std::size_t count = two_to_the(20);
    const Allocation<int> values = allocate_array<int>(2 * count, Device::cpu());
    std::fill_n(values.get(), count, 1);
    comm.all_reduce({values.get(), count}, {values.get() + count, count}, Op::sum);
    EXPECT_EQ(values[2 * count - 1], 2);
  });
}

#endif

TEST(Limits, TheAllocatorsFileIsLittleLongerThanItsAllocations) {
  Child alone([] {
    const auto large = allocate_array<std::byte>(two_to_the(29), Device::cpu());
    const auto small = allocate_array<std::byte>(1, Device::cpu());
    EXPECT_LE(file_size(cpu::SharedArena::existing()->fd()),
              two_to_the(29) + two_to_the(26) + getpagesize());
  });
  EXPECT_EQ(alone.join(), 0);
}

}  // namespace
}  // namespace allfold::test
