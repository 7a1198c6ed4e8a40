#include "control/launcher.hpp"

#include <unistd.h>

#include <cstdlib>
#include <fstream>
#include <initializer_list>
#include <sstream>

#include "allfold/error.hpp"
#include "base/text.hpp"
#include "control/identity.hpp"

namespace allfold::control {
namespace {

std::string text_of(const char* variable) {
  const char* value = std::getenv(variable);
  return value == nullptr ? "" : normalised(value);
}

bool is_set(const char* variable) { return !text_of(variable).empty(); }

int number_of(const char* variable, std::optional<int> if_unset = std::nullopt) {
  if (!is_set(variable)) {
    if (if_unset) return *if_unset;
    throw InvalidArgumentError(
        concat(variable, " is not set, though the launcher's other variables are"));
  }
  const int number = parse_number<int>(text_of(variable)).value_or(-1);
  if (number >= 0) return number;
  throw InvalidArgumentError(
      concat(variable, "=", text_of(variable), " is not a whole number from 0 up"));
}

Launch read_launch(const char* launcher, const char* size, const char* rank,
                   const char* local_rank) {
  Launch launch{launcher, number_of(size), number_of(rank), 0};
  if (launch.rank >= launch.size) {
    throw InvalidArgumentError(
        concat(rank, "=", launch.rank, " is not below ", size, "=", launch.size));
  }
  launch.local_rank = number_of(local_rank, launch.rank);
  return launch;
}

std::string spelled(std::initializer_list<const char*> variables) {
  std::string text;
  for (const char* variable : variables) text += concat(" ", variable, "=", text_of(variable));
  return text;
}

/// What lies after the first `start` in `text`, up to any of `stops`.
std::string word_after(const std::string& text, std::string_view start, std::string_view stops) {
  const std::size_t at = text.find(start);
  if (at == text.npos) return {};
  const std::string rest = text.substr(at + start.size());
  return rest.substr(0, rest.find_first_of(stops));
}

Job wide_job(const Launch& launch, const std::string& name, const std::string& head) {
  return {launch, id_for_wide_job(name + spelled({"ALLFOLD_SECRET"})), true, head};
}

bool has_ranks_elsewhere(const Launch& launch, const char* local_size) {
  return number_of(local_size, launch.size) < launch.size;
}

Job allfold_run_job() {
  const Launch launch =
      read_launch("allfold run", "ALLFOLD_SIZE", "ALLFOLD_RANK", "ALLFOLD_LOCAL_RANK");
  if (!is_set("ALLFOLD_ID"))
    throw InvalidArgumentError("ALLFOLD_ID is not set, though ALLFOLD_RANK is");
  return {launch, UniqueId::from_hex(text_of("ALLFOLD_ID"))};
}

Job torchrun_job() {
  const Launch launch = read_launch("torchrun", "WORLD_SIZE", "RANK", "LOCAL_RANK");
  const std::string name =
      spelled({"MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT"});
  if (!has_ranks_elsewhere(launch, "LOCAL_WORLD_SIZE")) return {launch, id_for_job(name)};
  // Each host counts its own restarts.
  return wide_job(launch, spelled({"MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID"}),
                  text_of("MASTER_ADDR"));
}

/// Where mpirun runs. Open MPI 4 gives its addresses, and 5 names the job "program-host-pid@1".
std::string open_mpi_head() {
  std::string addresses = word_after(text_of("OMPI_MCA_orte_hnp_uri"), "tcp://", ":;");
  if (!addresses.empty()) return addresses;
  const std::string host_and_pid = word_after(text_of("PMIX_NAMESPACE"), "-", "@");
  return host_and_pid.substr(0, host_and_pid.rfind('-'));
}

Job open_mpi_job() {
  const Launch launch = read_launch("mpirun", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK",
                                    "OMPI_COMM_WORLD_LOCAL_RANK");
  const std::string name = spelled({"PMIX_NAMESPACE", "OMPI_MCA_orte_precondition_transports",
                                    "OMPI_MCA_opal_precondition_transports"});
  if (has_ranks_elsewhere(launch, "OMPI_COMM_WORLD_LOCAL_SIZE"))
    return wide_job(launch, name, open_mpi_head());
  return {launch, id_for_job(name + spelled({"PMIX_SERVER_TMPDIR"}))};
}

std::string read_proc(int pid, const char* file) {
  std::ostringstream text;
  text << std::ifstream(concat("/proc/", pid, "/", file)).rdbuf();
  return text.str();
}

/// The nearest ancestor that was not itself started with `variable`.
int ancestor_without(const char* variable) {
  int pid = getppid();
  while (('\0' + read_proc(pid, "environ")).find('\0' + concat(variable, "=")) !=
         std::string::npos) {
    const std::string status = read_proc(pid, "status");
    const std::size_t field = status.find("\nPPid:");
    if (field == status.npos) break;
    pid = std::stoi(status.substr(field + 6));
  }
  return pid;
}

/// MPICH's launcher names no job, but one process of its own starts all the ranks of a host.
Job mpich_job() {
  const Launch launch = read_launch("mpirun", "PMI_SIZE", "PMI_RANK", "MPI_LOCALRANKID");
  const int proxy = ancestor_without("PMI_RANK");
  if (!has_ranks_elsewhere(launch, "MPI_LOCALNRANKS"))
    return {launch, id_for_job(concat("proxy ", proxy))};
  using namespace std::string_view_literals;
  const std::string mpirun = word_after(read_proc(proxy, "cmdline"), "--control-port\0"sv, "\0"sv);
  return wide_job(launch, mpirun, mpirun.substr(0, mpirun.rfind(':')));
}

/// The first in a list such as "node[08-11,14],gpu3".
std::string first_of_slurm_list(const std::string& list) {
  std::string name;
  for (std::size_t at = 0; at < list.size() && list[at] != ','; ++at) {
    if (list[at] != '[') {
      name += list[at];
      continue;
    }
    name += word_after(list.substr(at), "[", "-,]");
    at = std::min(list.find(']', at), list.size());
  }
  return name;
}

Job srun_job() {
  const char* size = is_set("SLURM_STEP_NUM_TASKS") ? "SLURM_STEP_NUM_TASKS" : "SLURM_NTASKS";
  const Launch launch = read_launch("srun", size, "SLURM_PROCID", "SLURM_LOCALID");
  const std::string name =
      spelled({"SLURM_CLUSTER_NAME", "SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_STEPID"});
  if (number_of("SLURM_STEP_NUM_NODES", 1) <= 1) return {launch, id_for_job(name)};
  return wide_job(launch, name, first_of_slurm_list(text_of("SLURM_STEP_NODELIST")));
}

/// A batch script has a SLURM_PROCID too, but no step; an interactive shell's step is no number.
bool is_srun_task() {
  const char* step = is_set("SLURM_STEP_ID") ? "SLURM_STEP_ID" : "SLURM_STEPID";
  return is_set("SLURM_PROCID") && parse_number<int>(text_of(step)).value_or(-1) >= 0;
}

}  // namespace

std::optional<Job> find_job() {
  if (is_set("ALLFOLD_RANK")) return allfold_run_job();
  if (is_set("RANK") && is_set("WORLD_SIZE")) return torchrun_job();
  if (is_set("OMPI_COMM_WORLD_RANK")) return open_mpi_job();
  if (is_set("PMI_RANK") && is_set("MPI_LOCALRANKID")) return mpich_job();
  if (is_srun_task()) return srun_job();
  return std::nullopt;
}

}  // namespace allfold::control
