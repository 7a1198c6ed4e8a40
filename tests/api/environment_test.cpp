// Settings and launchers.
#include <deque>
#include <numeric>

#include "bootstrap/identity.hpp"
#include "support/exercises.hpp"
#include "support/ranks.hpp"

namespace allfold::test {
namespace {

using Variables = std::vector<std::pair<const char*, std::string>>;

std::deque<ScopedVariable> set(const Variables& variables) {
  std::deque<ScopedVariable> scope;
  for (const auto& [name, value] : variables) scope.emplace_back(name, value);
  return scope;
}

Communicator alone(const Options& options = {}) {
  return {1, 0, UniqueId::generate_local(), options};
}

TEST(Settings, FillWhatOptionsLeaveOpenHoweverTheyAreTyped) {
  const auto scope = set({{"ALLFOLD_DEVICE", " CPU "},
                          {"ALLFOLD_TIMEOUT", "2.5"},
                          {"ALLFOLD_ALGORITHM", "Two-Shot"},
                          {"ALLFOLD_PROTOCOL", "auto"},
                          {"ALLFOLD_INSTRUCTION_SET", "portable"},
                          {"ALLFOLD_LOG", ""}});
  const Options options = alone().options();
  EXPECT_EQ(options.device, Device::cpu());
  EXPECT_EQ(options.timeout, Seconds{2.5});
  EXPECT_EQ(options.algorithm, Algorithm::two_shot);
  EXPECT_EQ(options.instruction_set, InstructionSet::portable);
  EXPECT_EQ(alone({.algorithm = Algorithm::one_shot}).options().algorithm, Algorithm::one_shot);
  EXPECT_TRUE(check_environment().empty());
}

TEST(Settings, RelaxedModeIsOptInAndChildrenKeepIt) {
  EXPECT_EQ(alone(cpu()).options().relaxed, false);
  Communicator relaxed = alone({.device = Device::cpu(), .relaxed = true});
  EXPECT_EQ(relaxed.split(0, 0).options().relaxed, true);
  EXPECT_EQ(relaxed.split(0, 0, {.relaxed = false}).options().relaxed, false);
  const ScopedVariable variable("ALLFOLD_RELAXED", " True ");
  EXPECT_EQ(alone(cpu()).options().relaxed, true);
  EXPECT_EQ(alone({.device = Device::cpu(), .relaxed = false}).options().relaxed, false);
}

TEST(Settings, ForcedMultimemGetsAWarningOnTheCpu) {
  const ScopedVariable variable("ALLFOLD_ALGORITHM", "multimem_one_shot");
  ::testing::internal::CaptureStderr();
  alone(cpu()).barrier();
  expect_mentions(::testing::internal::GetCapturedStderr(), {"multimem_one_shot is not used"});
}

TEST(Settings, ABadValueIsRefusedWithTheNearestValidOne) {
  const std::vector<std::array<const char*, 3>> cases{
      {"ALLFOLD_ALGORITHM", "twoshot", "did you mean two_shot?"},
      {"ALLFOLD_RELAXED", "ture", "did you mean true?"},
      {"ALLFOLD_LOG", "inf", "did you mean info?"},
      {"ALLFOLD_DEVICE", "gpu", "did you mean cuda?"},
      {"ALLFOLD_TIMEOUT", "-1", "positive number"},
      {"ALLFOLD_TIMEOUT", "nan", "positive number"}};
  for (const auto& [name, value, advice] : cases) {
    const ScopedVariable variable(name, value);
    expect_error<InvalidArgumentError>([] { alone(cpu()); }, {name, value, advice});
    EXPECT_EQ(check_environment().size(), 1U);
  }
}

TEST(Settings, AnUnknownNameIsReportedOnce) {
  const ScopedVariable variable("ALLFOLD_TIMOUT", "5");
  testing::internal::CaptureStderr();
  alone(cpu());
  alone(cpu());
  EXPECT_EQ(
      testing::internal::GetCapturedStderr(),
      "allfold: ALLFOLD_TIMOUT is not a setting and is ignored; did you mean ALLFOLD_TIMEOUT?\n");
}

TEST(Settings, NothingIsPrintedUnlessAskedAndThenOnce) {
  testing::internal::CaptureStderr();
  Communicator::create_all(3, cpu());
  EXPECT_EQ(testing::internal::GetCapturedStderr(), "");
  const ScopedVariable variable("ALLFOLD_LOG", "info");
  testing::internal::CaptureStderr();
  Communicator::create_all(3, cpu());
  Communicator::create_all(3, cpu());
  const std::string log = testing::internal::GetCapturedStderr();
  EXPECT_EQ(std::ranges::count(log, '\n'), 1) << log;
  expect_mentions(log, {"size 3", "device cpu", std::string{name(instruction_sets().front())}});
}

TEST(Launchers, EachOnesRanksFindEachOther) {
  const std::string id = UniqueId::generate_local().hex();
  const std::vector<std::tuple<const char*, const char*, Variables>> launchers{
      {"allfold run", "ALLFOLD_RANK", {{"ALLFOLD_SIZE", "3"}, {"ALLFOLD_ID", id}}},
      {"torchrun", "RANK", {{"WORLD_SIZE", "3"}, {"TORCHELASTIC_RUN_ID", id}}},
      {"mpirun", "OMPI_COMM_WORLD_RANK", {{"OMPI_COMM_WORLD_SIZE", "3"}, {"PMIX_NAMESPACE", id}}},
      {"mpirun", "PMI_RANK", {{"PMI_SIZE", "3"}, {"MPI_LOCALRANKID", "0"}}},
      {"srun",
       "SLURM_PROCID",
       {{"SLURM_NTASKS", "3"}, {"SLURM_JOB_ID", id}, {"SLURM_STEP_ID", "0"}}}};
  for (const auto& launcher : launchers) {
    const auto scope = set(std::get<2>(launcher));
    std::vector<Child> children;
    for (int rank = 0; rank < 3; ++rank) {
      const ScopedVariable own(std::get<1>(launcher), std::to_string(rank));
      children.emplace_back([&] {
        EXPECT_EQ(find_launch()->launcher, std::get<0>(launcher));
        Communicator first = Communicator::from_environment(cpu());
        Communicator second = Communicator::from_environment(cpu());
        EXPECT_EQ(first.rank(), rank);
        exercise_all_reduce(second, {3});
        exercise_all_reduce(first, {4});
      });
    }
    join_all(children);
  }
}

TEST(Launchers, ABatchScriptIsNoJob) {
  const auto scope = set({{"SLURM_PROCID", "0"}, {"SLURM_NTASKS", "8"}});
  EXPECT_EQ(Communicator::from_environment(cpu()).size(), 1);
}

TEST(Launchers, NonsenseAndOtherHostsAreRefused) {
  const auto join = [](const Variables& variables) {
    const auto scope = set(variables);
    Communicator::from_environment(cpu());
  };
  expect_error<InvalidArgumentError>(
      [&] {
        join({{"RANK", "4"}, {"WORLD_SIZE", "4"}});
      },
      {"RANK=4", "WORLD_SIZE=4"});
  expect_error<InvalidArgumentError>(
      [&] {
        join({{"ALLFOLD_RANK", "0"}});
      },
      {"ALLFOLD_SIZE is not set"});
  expect_error<InvalidArgumentError>(
      [&] {
        join({{"RANK", "0"}, {"WORLD_SIZE", "4"}, {"LOCAL_WORLD_SIZE", "2"}});
      },
      {"spans hosts", "set ALLFOLD_ADDRESS"});
}

TEST(Launchers, EveryNumberHasALimit) {
  const Variables torchrun{{"RANK", "0"}, {"WORLD_SIZE", "2"}, {"MASTER_PORT", "1"}};
  const Variables open_mpi{{"OMPI_COMM_WORLD_RANK", "0"}, {"OMPI_COMM_WORLD_SIZE", "2"}};
  const Variables mpich{{"PMI_RANK", "0"}, {"PMI_SIZE", "2"}, {"MPI_LOCALRANKID", "0"}};
  const Variables srun{{"SLURM_PROCID", "0"}, {"SLURM_NTASKS", "2"}, {"SLURM_STEP_ID", "0"}};
  const std::vector<std::tuple<Variables, const char*, const char*>> cases{
      {torchrun, "WORLD_SIZE", "1 to 4096"},
      {torchrun, "RANK", "0 to 4095"},
      {torchrun, "LOCAL_RANK", "0 to 4095"},
      {torchrun, "LOCAL_WORLD_SIZE", "1 to 4096"},
      {torchrun, "MASTER_PORT", "0 to 65535"},
      {open_mpi, "OMPI_COMM_WORLD_SIZE", "1 to 4096"},
      {open_mpi, "OMPI_COMM_WORLD_LOCAL_SIZE", "1 to 4096"},
      {mpich, "PMI_SIZE", "1 to 4096"},
      {mpich, "MPI_LOCALNRANKS", "1 to 4096"},
      {srun, "SLURM_STEP_NUM_TASKS", "1 to 4096"},
      {srun, "SLURM_STEP_NUM_NODES", "1 to 4096"}};
  for (const auto& [others, name, range] : cases) {
    for (const char* value : {"-1", "65536", "2147483647", "99999999999999999999", "1e3"}) {
      const auto scope = set(others);
      const ScopedVariable variable(name, value);
      expect_error<InvalidArgumentError>([] { Communicator::from_environment(cpu()); },
                                         {std::string{name} + "=" + value, range});
    }
  }
}

TEST(KeyedHash, GivesTheValueInSipHashsSpecification) {
  std::string message(15, 0);
  std::iota(message.begin(), message.end(), 0);
  EXPECT_EQ(bootstrap::keyed_hash({0x0706'0504'0302'0100, 0x0F0E'0D0C'0B0A'0908}, message),
            0xA129'CA61'49BE'45E5);
}

}  // namespace
}  // namespace allfold::test
