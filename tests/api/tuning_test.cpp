// Tuning files: how they are read, and what they do to a communicator.
#include "core/tuning.hpp"

#include <unistd.h>

#include <fstream>

#include "support/exercises.hpp"
#include "support/ranks.hpp"

namespace allfold::test {
namespace {

/// A file with this text, named in ALLFOLD_TUNING until the end of the scope.
class TuningFile {
 public:
  explicit TuningFile(const std::string& text) { std::ofstream(path_) << text; }
  TuningFile(const TuningFile&) = delete;
  TuningFile& operator=(const TuningFile&) = delete;
  ~TuningFile() { remove(); }

  void remove() const { unlink(path_.c_str()); }

 private:
  std::string path_ = testing::TempDir() + "Tuning " + std::to_string(getpid());
  ScopedVariable variable_{"ALLFOLD_TUNING", path_};
};

Choice choice_for(Communicator& comm, std::size_t bytes) {
  std::vector<std::uint8_t> data(bytes);
  comm.all_reduce(data, Op::sum);
  return comm.last_choice();
}

TEST(TuningFormat, Version1KeepsItsMeaning) {
  const Tuning tuning = Tuning::parse(R"(format = 1
[cpu, 4 ranks]
one_shot_up_to = 1.5 KiB
ll_up_to = default
[cpu]
one_shot_up_to = always
ll_up_to = 96 B
direct_from = never
[cuda, 8 ranks]
ll_up_to = never
one_shot_up_to = 1M
one_shot_up_to = 2M
[hosts]
one_shot_up_to = 4096
)");
  const Threshold unlimited{Threshold::unlimited};
  EXPECT_EQ(tuning.select(Medium::cpu, 4), (Thresholds{{}, Threshold{1536}, unlimited}));
  EXPECT_EQ(tuning.select(Medium::cpu, 3), (Thresholds{Threshold{96}, unlimited, unlimited}));
  EXPECT_EQ(tuning.select(Medium::cuda, 8), (Thresholds{Threshold{0}, Threshold{2 << 20}}));
  EXPECT_EQ(tuning.select(Medium::cuda, 4), Thresholds{});
  for (const Medium medium : {Medium::cpu_hosts, Medium::cuda_hosts})
    EXPECT_EQ(tuning.select(medium, 64), (Thresholds{.one_shot_up_to = Threshold{4096}}));
}

TEST(TuningFormat, AcrossHostsEachDeviceHasItsSection) {
  const Tuning tuning = Tuning::parse(R"(format = 1
[cuda hosts]
one_shot_up_to = 1
[CUDA-hosts, 8 ranks]
one_shot_up_to = 2
[hosts, 4 ranks]
one_shot_up_to = 3
)");
  const auto limit = [&](bool on_gpu, bool spans_hosts, int ranks) {
    return tuning.select(medium_of(on_gpu, spans_hosts), ranks).one_shot_up_to;
  };
  EXPECT_EQ(limit(true, true, 4), Threshold{1});
  EXPECT_EQ(limit(true, true, 8), Threshold{2});
  EXPECT_EQ(limit(false, true, 4), Threshold{3});
  EXPECT_EQ(limit(false, true, 8), Threshold{});
  EXPECT_EQ(limit(true, false, 8), Threshold{});
}

TEST(TuningFormat, HandEditsReadTheSame) {
  for (const char* text :
       {"format=1\n[cpu 4]\nll_up_to=65536",
        "\xEF\xBB\xBF# mine\r\nFORMAT = 1\r\n\r\n[ CPU, 4 Ranks ]\r\n  LL-Up-To = 64KB # why\r\n",
        "format: '1'\r[cpu,\t4 ranks]\r; why\rll up to: \"64\xC2\xA0KiB\"\r",
        "format = 1\n[cuda]\n\xEF\xBB\xBF format = 1\n[cpu]\nll_up_to = .0625m\n"}) {
    EXPECT_EQ(Tuning::parse(text).select(Medium::cpu, 4), Thresholds{Threshold{65536}}) << text;
  }
}

TEST(TuningFormat, ABadLineIsNamed) {
  const std::string start = "format = 1\r\n[cpu]\r\n";
  const std::vector<std::pair<std::string, std::vector<std::string>>> cases{
      {"format = 2", {"line 1", "reads format 1"}},
      {"\n[cpu]", {"line 2", "format = 1"}},
      {"format = 1\nll_up_to = 1", {"line 2", "after a section"}},
      {start + "oneshot_up_to = 1", {"line 3", "did you mean one_shot_up_to?"}},
      {start + "ll_up_to 1", {"line 3", "name = value"}},
      {start + "ll_up_to =", {"line 3", "not a size"}},
      {start + "ll_up_to = -1", {"line 3", "\"-1\""}},
      {start + "ll_up_to = 1,5K", {"line 3", "\"1,5k\""}},
      {start + "ll_up_to = 1.024", {"line 3", "\"1.024\""}},
      {start + "ll_up_to = 4 pages", {"line 3", "not a size"}},
      {start + "[gpu]", {"line 3", "did you mean cuda?"}},
      {start + "[gpu_hosts]", {"line 3", "did you mean cuda_hosts?"}},
      {start + "[cpu, 0 ranks]", {"line 3", "no section"}},
      {start + "[]", {"line 3", "no section"}},
      {start + "[hosts]\nll_up_to = 1", {"line 4", "no threshold of hosts"}},
      {std::string("f\0o\0", 4), {"UTF-16"}}};
  for (const auto& each : cases)
    expect_error<InvalidArgumentError>([&] { Tuning::parse(each.first); }, each.second);
}

TEST(Tuning, MovesEachThresholdAndOutlivesItsFile) {
  const TuningFile file("format=1\n[cpu]\nll_up_to=20K\none_shot_up_to=100K\ndirect_from=200K");
  on_threads(4, [&](Communicator& comm) {
    EXPECT_EQ(choice_for(comm, 20 << 10), (Choice{Algorithm::one_shot, Protocol::ll}));
    EXPECT_EQ(choice_for(comm, 100 << 10), (Choice{Algorithm::one_shot, Protocol::simple}));
    EXPECT_EQ(choice_for(comm, 101 << 10), (Choice{Algorithm::two_shot, Protocol::simple}));
    EXPECT_EQ(choice_for(comm, 200 << 10), (Choice{Algorithm::two_shot, Protocol::direct}));
    file.remove();
    Communicator half = comm.split(comm.rank() % 2, 0);
    EXPECT_EQ(choice_for(half, 20 << 10), (Choice{Algorithm::one_shot, Protocol::ll}));
  });
}

TEST(Tuning, AForcedChoiceWins) {
  const TuningFile file("format=1\n[cpu]\nll_up_to=always\none_shot_up_to=always");
  Options options = cpu();
  options.algorithm = Algorithm::two_shot;
  const auto body = [](Communicator& comm) {
    EXPECT_EQ(choice_for(comm, 64).algorithm, Algorithm::two_shot);
  };
  on_threads(2, body, options);
}

TEST(Tuning, NeverChangesAResult) {
  for (const char* lines : {"ll_up_to=always\none_shot_up_to=always",
                            "ll_up_to=never\none_shot_up_to=never\ndirect_from=always",
                            "ll_up_to=never\none_shot_up_to=always\ndirect_from=never"}) {
    const TuningFile file(std::string{"format=1\n[cpu]\n"} + lines);
    on_threads(3, [](Communicator& comm) {
      for (const std::size_t count : {0, 1, 1500, 20'001}) exercise_everything(comm, {count});
    });
  }
}

/// Rank 1 has a file with this text, and rank 0 has none.
template <class Check>
void set_up_with_one_file(const std::string& text, Check check) {
  const UniqueId id = UniqueId::generate_local();
  std::vector<Child> children;
  children.reserve(2);
  for (int rank = 0; rank < 2; ++rank) {
    children.emplace_back([&] {
      std::optional<TuningFile> file;
      if (rank == 1) file.emplace(text);
      check([&] { Communicator(2, rank, id, cpu()).barrier(); });
    });
  }
  join_all(children);
}

TEST(ProcessesWithTuning, FailAtSetUpIfTheirThresholdsDiffer) {
  set_up_with_one_file("format=1\n[cpu]\nll_up_to=2K", [](const auto& join) {
    expect_error<MismatchError>(
        join, {"rank 0 has ll_up_to = default", "rank 1 has ll_up_to = 2 KiB", "ALLFOLD_TUNING"});
  });
  set_up_with_one_file("format=1\n[cpu 3]\nll_up_to=2K",
                       [](const auto& join) { EXPECT_NO_THROW(join()); });
}

TEST(ProcessesWithTuning, FollowRank0IfTheyDifferOnlyForAChild) {
  const TuningFile file("format=1\n[cpu 2]\nll_up_to=never");
  const UniqueId id = UniqueId::generate_local();
  std::vector<Child> children;
  children.reserve(3);
  for (const int rank : {0, 1, 2}) {
    children.emplace_back([&] {
      if (rank != 0) unsetenv("ALLFOLD_TUNING");
      Communicator pair =
          Communicator(3, rank, id, cpu()).split(rank < 2 ? 0 : Communicator::no_color, 0);
      if (!pair) return;
      exercise_all_reduce(pair, {10});
      EXPECT_EQ(pair.last_choice().protocol, Protocol::simple);
    });
  }
  join_all(children);
}

TEST(ProcessesWithTuning, AllHearOfOnesBadFile) {
  set_up_with_one_file("format=1\n[cpus]", [](const auto& join) {
    expect_error<Error>(join, {"ALLFOLD_TUNING", "line 2"});
  });
}

TEST(Tuning, AFileThatCannotBeReadIsReported) {
  for (const auto& [path, reason] :
       {std::pair{"/no/such/file", "No such file"}, std::pair{"/", "Is a directory"},
        std::pair{"/dev/zero", "longer than 1 MiB"}}) {
    const ScopedVariable variable("ALLFOLD_TUNING", path);
    expect_error<InvalidArgumentError>([] { Communicator::create_all(2, cpu()); }, {path, reason});
    EXPECT_EQ(check_environment().size(), 1U);
  }
}

}  // namespace
}  // namespace allfold::test
