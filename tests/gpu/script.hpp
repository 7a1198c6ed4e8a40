// A list of random calls with their right results, and one rank's way through it.
#pragma once

#include <algorithm>

#include "gpu/ranks.hpp"

namespace allfold::testing {

struct Script {
  Script(int ranks, int calls, std::size_t most_bytes) : random(ranks) {
    for (int i = 0; i < calls; ++i) add(random_recipe(ranks, most_bytes, random));
  }
  void add(const Recipe& recipe) {
    recipes.push_back(recipe);
    scenarios.push_back(make_scenario(recipe, random));
  }

  Random random;
  std::vector<Recipe> recipes;
  std::vector<Scenario> scenarios;
};

/// One rank's buffers for a whole script, so that its calls can run back to back.
class Player {
 public:
  Player(const Script& script, int rank, cudaStream_t stream, int gpu = 0)
      : script_(script), rank_(rank), stream_(stream), memory_(join(), stream, gpu) {}

  void call(Communicator& comm, std::size_t i) {
    make_call(comm, script_.scenarios[i][rank_], memory_.data() + starts_[i], stream_);
  }
  void call_all(Communicator& comm) {
    for (std::size_t i = 0; i < script_.scenarios.size(); ++i) call(comm, i);
  }

  void check(Communicator& comm) {
    const Bytes found = memory_.read();
    comm.synchronize();
    for (std::size_t i = 0; i < script_.scenarios.size(); ++i) {
      const Bytes& expected = script_.scenarios[i][rank_].expected;
      const auto first_wrong = std::mismatch(expected.begin(), expected.end(), &found[starts_[i]]);
      ASSERT_EQ(first_wrong.first - expected.begin(), std::ssize(expected))
          << "rank " << rank_ << ", " << name(comm.options().algorithm) << " "
          << name(comm.options().protocol) << ": " << describe(script_.recipes[i]);
    }
  }

 private:
  Bytes join() {
    Bytes all;
    for (const Scenario& scenario : script_.scenarios) {
      starts_.push_back(all.size());
      all.insert(all.end(), scenario[rank_].memory.begin(), scenario[rank_].memory.end());
    }
    return all;
  }

  const Script& script_;
  int rank_;
  cudaStream_t stream_;
  std::vector<std::size_t> starts_;
  OnDevice<std::byte> memory_;
};

}  // namespace allfold::testing
