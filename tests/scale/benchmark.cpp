// Usage: scale_benchmark [RANKS[/HOSTS]...]
//
// Prints the tables of docs/scale.md, with a column for each job.
#include <cstdio>
#include <exception>
#include <functional>
#include <string>
#include <vector>

#include "scale/job.hpp"

namespace {

using allfold::scale::StepCost;

constexpr double idle_seconds = 1;

void print_table(const char* title, int decimals, const std::vector<std::string>& jobs,
                 const std::vector<std::vector<StepCost>>& costs,
                 const std::function<double(const StepCost&)>& figure) {
  std::printf("| %s |", title);
  for (const std::string& job : jobs) std::printf(" %s |", job.c_str());
  std::printf("\n|---|");
  for (std::size_t job = 0; job < jobs.size(); ++job) std::printf("---:|");
  for (std::size_t step = 0; step < costs.front().size(); ++step) {
    std::printf("\n| %s |", costs.front()[step].name.c_str());
    for (const auto& job : costs) std::printf(" %.*f |", decimals, figure(job[step]));
  }
  std::printf("\n\n");
}

}  // namespace

int main(int count, char** arguments) try {
  std::vector<std::string> jobs(arguments + 1, arguments + count);
  if (jobs.empty()) jobs = {"16", "64", "256", "512", "64/64"};
  std::vector<std::vector<StepCost>> costs;
  for (const std::string& job : jobs) {
    const std::size_t slash = job.find('/');
    costs.push_back(
        allfold::scale::run_job({.ranks = std::stoi(job),
                                 .hosts = slash == job.npos ? 1 : std::stoi(job.substr(slash + 1)),
                                 .idle_seconds = idle_seconds}));
  }
  print_table("Wall time, ms", 1, jobs, costs, [](auto& cost) { return 1e3 * cost.seconds; });
  print_table("CPU time of all ranks, ms", 1, jobs, costs,
              [](auto& cost) { return 1e3 * cost.cpu_seconds; });
  print_table("Memory of all ranks, MiB", 1, jobs, costs,
              [](auto& cost) { return static_cast<double>(cost.memory_bytes) / (1 << 20); });
  print_table("Most descriptors in a rank", 0, jobs, costs,
              [](auto& cost) { return cost.descriptors; });
} catch (const std::exception& error) {
  std::fprintf(stderr, "scale_benchmark: %s\n", error.what());
  return 1;
}
