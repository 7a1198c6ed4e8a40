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

UniqueId id_from(std::initializer_list<const char*> variables, std::string job = {}) {
  for (const char* variable : variables) job += concat(" ", variable, "=", text_of(variable));
  return id_for_job(job);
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
  return {
      launch,
      id_from({"MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT"}),
      has_ranks_elsewhere(launch, "LOCAL_WORLD_SIZE")};
}

Job open_mpi_job() {
  const Launch launch = read_launch("mpirun", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK",
                                    "OMPI_COMM_WORLD_LOCAL_RANK");
  return {launch,
          id_from({"PMIX_NAMESPACE", "PMIX_SERVER_TMPDIR", "OMPI_MCA_orte_precondition_transports",
                   "OMPI_MCA_opal_precondition_transports"}),
          has_ranks_elsewhere(launch, "OMPI_COMM_WORLD_LOCAL_SIZE")};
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
  return {launch, id_from({}, concat("proxy ", ancestor_without("PMI_RANK"))),
          has_ranks_elsewhere(launch, "MPI_LOCALNRANKS")};
}

Job srun_job() {
  const char* size = is_set("SLURM_STEP_NUM_TASKS") ? "SLURM_STEP_NUM_TASKS" : "SLURM_NTASKS";
  return {read_launch("srun", size, "SLURM_PROCID", "SLURM_LOCALID"),
          id_from({"SLURM_CLUSTER_NAME", "SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_STEPID"}),
          number_of("SLURM_STEP_NUM_NODES", 1) > 1};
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
