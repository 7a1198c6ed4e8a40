// Who may join a launcher's job, on one host and across hosts.
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <map>

#include "bootstrap/rendezvous.hpp"
#include "support/ranks.hpp"

namespace allfold::test {
namespace {

namespace fs = std::filesystem;
using Environment = std::map<std::string, std::string>;

Environment operator|(Environment usual, const Environment& changes) {
  for (const auto& [name, value] : changes) usual[name] = value;
  return usual;
}

Environment secret(const std::string& word) { return {{"ALLFOLD_SECRET", word}}; }

/// Its processes have a home folder of their own.
class WithHome : public testing::Test {
 protected:
  WithHome() { fs::create_directory(home); }
  ~WithHome() override { fs::remove_all(home); }

  Child start(const Environment& variables, const std::function<void()>& body) const {
    return Child([&] {
      for (const auto& [name, value] :
           Environment{{"HOME", home}, {"ALLFOLD_SECRET", ""}} | variables)
        setenv(name.c_str(), value.c_str(), 1);
      body();
    });
  }
  void run(const Environment& variables, const std::function<void()>& body) const {
    EXPECT_EQ(start(variables, body).join(), 0);
  }
  void write_key(const std::string& text, mode_t mode = 0600) const {
    fs::create_directory(key.parent_path());
    std::ofstream(key) << text;
    chmod(key.c_str(), mode);
  }

  const fs::path home = testing::TempDir() + "allfold-home-" + std::to_string(getpid());
  const fs::path key = home / ".allfold/key";
};

/// The parameter is whether each rank has a host of its own.
class Secrets : public WithHome, public testing::WithParamInterface<bool> {
 protected:
  static Environment rank_of(int size, int rank) {
    Environment usual{{"RANK", std::to_string(rank)},
                      {"WORLD_SIZE", std::to_string(size)},
                      {"MASTER_ADDR", "127.0.0.1"},
                      {"MASTER_PORT", std::to_string(1 + getpid() % 65'535)},
                      {"ALLFOLD_INTERFACE", "lo"}};
    if (!GetParam()) return usual;
    return usual |
           Environment{{"LOCAL_WORLD_SIZE", "1"}, {"ALLFOLD_HOST_ID", std::to_string(rank)}};
  }

  /// Every rank of its communicator must have the same `job`.
  static std::function<void()> joins(int job) {
    return [job] {
      Communicator comm = Communicator::from_environment(cpu());
      std::array sum{job};
      comm.all_reduce(sum, Op::sum);
      EXPECT_EQ(sum[0], job * comm.size());
    };
  }
  /// A failure at the timeout would be a TimeoutError.
  static void is_refused() {
    const Error error = expect_error<MismatchError>([] { Communicator::from_environment(cpu()); },
                                                    {"secrets differ", "same ALLFOLD_SECRET"});
    EXPECT_EQ(std::string_view{error.what()}.find("esame"), std::string_view::npos);
  }
  static void times_out() {
    expect_error<TimeoutError>([] { Communicator::from_environment(cpu(0.3)); });
  }
};

INSTANTIATE_TEST_SUITE_P(, Secrets, testing::Bool(),
                         [](const auto& info) { return info.param ? "AcrossHosts" : "OnOneHost"; });

TEST_P(Secrets, ThatDifferFailEveryRankWithTheRemedy) {
  for (const std::vector<std::string>& words : {std::vector<std::string>{"Sesame", "sesame"},
                                                {"", "sesame", "sesame"},
                                                {"sesame", "sesame", "sesame 2", "sesame 3"}}) {
    std::vector<Child> ranks;
    ranks.reserve(words.size());
    for (int rank = 0; rank < std::ssize(words); ++rank)
      ranks.push_back(start(rank_of(words.size(), rank) | secret(words[rank]), is_refused));
    join_all(ranks);
  }
}

TEST_P(Secrets, OfAStrangerFailOnlyTheStranger) {
  std::vector<Child> ranks;
  ranks.push_back(start(rank_of(3, 0) | secret("sesame"), joins(1)));
  run(rank_of(3, 1) | secret("not sesame"), is_refused);
  // Longer than rank 0 waits once strangers have claimed every rank that it lacks.
  sleep_for(3);
  for (const int rank : {1, 2})
    ranks.push_back(start(rank_of(3, rank) | secret(" sesame\r\n"), joins(1)));
  join_all(ranks);
}

TEST_P(Secrets, KeepApartTwoJobsThatShareAllElse) {
  std::vector<Child> ranks;
  for (const int rank : {0, 1}) {
    for (const int job : {1, 100})
      ranks.push_back(start(rank_of(2, rank) | secret(std::to_string(job)), joins(job)));
    sleep_for(0.7);
  }
  join_all(ranks);
}

TEST_P(Secrets, AreNotNeededWhereAnythingElseTellsJobsApart) {
  const Environment step{{"SLURM_JOB_ID", "7"}, {"SLURM_PROCID", "0"}, {"SLURM_NTASKS", "2"}};
  const std::vector<std::array<Environment, 2>> pairs{
      {{{{"TORCHELASTIC_RUN_ID", "run"}}, {{"TORCHELASTIC_RUN_ID", "Run"}}}},
      {step | Environment{{"SLURM_STEP_ID", "0"}}, step | Environment{{"SLURM_STEP_ID", "1"}}}};
  for (const auto& pair : pairs) {
    std::vector<Child> ranks;
    for (const int rank : {0, 1}) ranks.push_back(start(rank_of(2, rank) | pair[rank], times_out));
    join_all(ranks);
  }
}

TEST_P(Secrets, AreNotNeededToKeepASchedulersJobsApart) {
  const auto is_refused_for_its_job = [] {
    expect_error<MismatchError>([] { Communicator::from_environment(cpu()); },
                                {"rank 0 and rank 2 are in different jobs"});
  };
  const std::array jobs{"7", "", "8"};
  std::vector<Child> ranks;
  for (const int rank : {0, 1, 2}) {
    ranks.push_back(start(rank_of(3, rank) | Environment{{"SLURM_JOB_ID", jobs[rank]}},
                          GetParam() ? +is_refused_for_its_job : times_out));
  }
  join_all(ranks);
}

TEST_P(Secrets, AreNeededWhereNothingElseDoes) {
  const Environment bare{{"MASTER_PORT", ""}, {"TORCHELASTIC_RUN_ID", "none"}};
  run(rank_of(2, 0) | bare, [] {
    expect_error<InvalidArgumentError>([] { Communicator::from_environment(cpu()); },
                                       {"set MASTER_PORT", "set ALLFOLD_SECRET"});
  });
  run(rank_of(1, 0) | bare, joins(1));
  std::vector<Child> ranks;
  for (const int rank : {0, 1})
    ranks.push_back(start(rank_of(2, rank) | bare | secret(home), joins(1)));
  join_all(ranks);
  EXPECT_FALSE(fs::exists(key));
}

TEST_P(Secrets, ComeFromTheKeyFileAcrossHostsOnly) {
  std::vector<Child> ranks;
  for (const int rank : {0, 1, 2}) ranks.push_back(start(rank_of(3, rank), joins(1)));
  join_all(ranks);
  EXPECT_EQ(fs::exists(key), GetParam());
}

TEST_F(WithHome, SecretsCountBesideAnIdFromTheLauncher) {
  const Environment job{{"ALLFOLD_ID", UniqueId::generate_local().hex()}, {"ALLFOLD_SIZE", "2"}};
  std::vector<Child> ranks;
  for (const char* rank : {"0", "1"}) {
    ranks.push_back(start(job | secret(rank) | Environment{{"ALLFOLD_RANK", rank}}, [] {
      expect_error<MismatchError>([] { Communicator::from_environment(cpu()); },
                                  {"ALLFOLD_SECRET"});
    }));
  }
  join_all(ranks);
}

TEST_F(WithHome, SecretsCountBesideAUniqueIdOnTheRanksThatHaveOne) {
  const UniqueId id = UniqueId::generate_local();
  for (const std::string other : {"Sesame", "sesame", ""}) {
    std::vector<Child> ranks;
    for (const int rank : {0, 1}) {
      ranks.push_back(start(secret(rank == 0 ? "sesame" : other), [&] {
        const auto join = [&] { Communicator(2, rank, id, cpu()).barrier(); };
        if (other != "Sesame") return join();
        expect_error<MismatchError>(join, {"secrets differ", "ALLFOLD_SECRET"});
      }));
    }
    join_all(ranks);
  }
}

using KeyFile = WithHome;

TEST_F(KeyFile, IsMadeOnceForItsUserAloneHoweverManyRace) {
  const auto go = shared<std::atomic<bool>>();
  const auto keys = shared<std::array<std::array<char, 65>, 16>>();
  std::vector<Child> racers;
  for (auto& seen : *keys) {
    racers.push_back(start({}, [&] {
      umask(0);
      wait_until([&] { return go->load(); });
      EXPECT_EQ(bootstrap::read_key_file().copy(seen.data(), seen.size()), 64U);
    }));
  }
  *go = true;
  join_all(racers);
  EXPECT_EQ(std::ranges::count(*keys, keys->front()), std::ssize(*keys));
  EXPECT_EQ(fs::status(key).permissions(), fs::perms::owner_read | fs::perms::owner_write);
  EXPECT_EQ(std::distance(fs::directory_iterator(key.parent_path()), {}), 1);
}

TEST_F(KeyFile, MayHaveBeenSavedByAnyEditor) {
  for (const char* text : {"Sesame", "Sesame\n", "Sesame\r\n\r\n", "\xEF\xBB\xBFSesame\r\n"}) {
    write_key(text, 0400);
    run({}, [] { EXPECT_EQ(bootstrap::read_key_file(), "Sesame"); });
    fs::remove(key);
  }
}

TEST_F(KeyFile, ThatIsNoSecretIsRefusedWithTheRemedy) {
  const auto expect_refusal = [&](const std::string& words) {
    run({}, [&] { expect_error<InvalidArgumentError>(bootstrap::read_key_file, {key, words}); });
    fs::remove(key);
  };
  for (const mode_t mode : {0640, 0604, 0620}) {
    write_key("sesame", mode);
    expect_refusal("chmod 600 " + key.string());
  }
  write_key("\n");
  expect_refusal("is empty");
  write_key(std::string(5000, 'x'));
  expect_refusal("longer than 4 KiB");
  write_key(std::string{"\xFF\xFEs\0e\0", 6});
  expect_refusal("UTF-8");
  ASSERT_EQ(mkfifo(key.c_str(), 0600), 0);
  expect_refusal("not a regular file");
  write_key("sesame");
  if (chown(key.c_str(), geteuid() + 1, -1) == 0) expect_refusal("belongs to user");
}

TEST_F(KeyFile, BeyondTheLimitOnFileSizesIsAnErrorAndNoSignal) {
  run({}, [] {
    const rlimit none{0, 0};
    ASSERT_EQ(setrlimit(RLIMIT_FSIZE, &none), 0);
    expect_error<ResourceError>(bootstrap::read_key_file, {"key file", "ulimit -f"});
  });
}

TEST_F(KeyFile, WithoutAHomeNamesTheOtherWay) {
  for (const std::string& folder : {std::string{}, (home / "missing").string(), {"/proc"}}) {
    run({{"HOME", folder}}, [&] {
      expect_error<ResourceError>(bootstrap::read_key_file, {folder, "key file", "ALLFOLD_SECRET"});
    });
  }
}

}  // namespace
}  // namespace allfold::test
