#include "bootstrap/launcher.hpp"

#include <sys/stat.h>
#include <unistd.h>

#include <cstdlib>
#include <fstream>
#include <initializer_list>
#include <sstream>

#include "allfold/error.hpp"
#include "bootstrap/identity.hpp"
#include "core/signature.hpp"
#include "util/standard_descriptors.hpp"
#include "util/text.hpp"

namespace allfold::bootstrap {
namespace {

bool is_set(const char* variable) { return !text_of(variable).empty(); }

int number_of(const char* variable, int least, int most, std::optional<int> if_unset = {}) {
  if (!is_set(variable)) {
    if (if_unset) return *if_unset;
    throw InvalidArgumentError(
        concat(variable, " is not set, though the launcher's other variables are"));
  }
  const int number = parse_number<int>(text_of(variable)).value_or(-1);
  if (number >= least && number <= most) return number;
  constexpr std::size_t most_shown = 32;
  throw InvalidArgumentError(concat(variable, "=", text_of(variable).substr(0, most_shown),
                                    " is not a whole number from ", least, " to ", most));
}

int count_in(const char* variable, std::optional<int> if_unset = {}) {
  return number_of(variable, 1, max_ranks, if_unset);
}

int rank_in(const char* variable, std::optional<int> if_unset = {}) {
  return number_of(variable, 0, max_ranks - 1, if_unset);
}

LaunchedJob job_from(const char* launcher, const char* size, const char* rank,
                     const char* local_rank) {
  Launch launch{launcher, count_in(size), rank_in(rank), 0};
  if (launch.rank >= launch.size) {
    throw InvalidArgumentError(
        concat(rank, "=", launch.rank, " is not below ", size, "=", launch.size));
  }
  launch.local_rank = rank_in(local_rank, launch.rank);
  return {launch};
}

/// Those that are set, for a job's name.
std::string format_variables(std::initializer_list<const char*> variables) {
  std::string text;
  for (const char* variable : variables) {
    if (is_set(variable)) text += concat(variable, "=", text_of(variable)) + '\0';
  }
  return text;
}

/// What lies after the first `start` in `text`, up to any of `stops`.
std::string word_after(const std::string& text, std::string_view start, std::string_view stops) {
  const std::size_t at = text.find(start);
  if (at == text.npos) return {};
  const std::string rest = text.substr(at + start.size());
  return rest.substr(0, rest.find_first_of(stops));
}

HostCount hosts_from(const LaunchedJob& job, const char* local_size) {
  const bool has_all = count_in(local_size, job.launch.size) >= job.launch.size;
  return has_all ? HostCount::one : HostCount::several;
}

LaunchedJob allfold_run_job() {
  LaunchedJob job = job_from("allfold run", "ALLFOLD_SIZE", "ALLFOLD_RANK", "ALLFOLD_LOCAL_RANK");
  if (!is_set("ALLFOLD_ID"))
    throw InvalidArgumentError("ALLFOLD_ID is not set, though ALLFOLD_RANK is");
  job.id = UniqueId::from_hex(text_of("ALLFOLD_ID"));
  return job;
}

/// Only torchrun and DeepSpeed's launcher are believed when they say that all ranks are here. A
/// script may set LOCAL_WORLD_SIZE to the size, or leave that of an outer job.
HostCount torchrun_hosts(const LaunchedJob& job) {
  const bool is_deepspeed = is_set("CROSS_SIZE") && !is_set("LOCAL_WORLD_SIZE");
  const int local_size = count_in(is_deepspeed ? "LOCAL_SIZE" : "LOCAL_WORLD_SIZE", max_ranks + 1);
  if (local_size < job.launch.size) return HostCount::several;
  const bool is_believed =
      local_size == job.launch.size && (is_deepspeed || is_set("GROUP_WORLD_SIZE"));
  return is_believed || job.launch.size == 1 ? HostCount::one : HostCount::unknown;
}

/// Many scripts set torchrun's variables themselves, with the same port in every job.
LaunchedJob torchrun_job() {
  LaunchedJob job = job_from("torchrun", "WORLD_SIZE", "RANK", "LOCAL_RANK");
  job.hosts = torchrun_hosts(job);
  job.head = normalised(text_of("MASTER_ADDR"));
  const int port = number_of("MASTER_PORT", 0, 65'535, 0);
  // torchrun's default is the same as having no id.
  const std::string run = text_of("TORCHELASTIC_RUN_ID");
  const bool has_run_id = !run.empty() && run != "none";
  job.name = concat("env ", port, " ", has_run_id ? format_variables({"TORCHELASTIC_RUN_ID"}) : "");
  job.is_named_by_head = true;
  // torchrun's agents have found each other already, and may be in several of a scheduler's jobs.
  (is_set("TORCHELASTIC_USE_AGENT_STORE") ? job.name_on_host : job.scheduler_job) +=
      format_variables({"SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID"});
  // Each agent counts its own restarts, and has a folder of its own with a random name.
  const std::string error_file = text_of("TORCHELASTIC_ERROR_FILE");
  const std::size_t folder_end = error_file.rfind("/attempt_");
  job.name_on_host += format_variables({"TORCHELASTIC_RESTART_COUNT"});
  if (folder_end != error_file.npos) job.name_on_host += error_file.substr(0, folder_end);
  if (port == 0 && !has_run_id) {
    job.missing_name =
        "beside RANK and WORLD_SIZE, set MASTER_PORT to a port that no other job uses";
  }
  return job;
}

/// Where mpirun runs. Open MPI 4 gives its addresses, and 5 names the job "program-host-pid@1".
std::string open_mpi_head() {
  std::string addresses = word_after(text_of("OMPI_MCA_orte_hnp_uri"), "tcp://", ":;");
  if (!addresses.empty()) return addresses;
  const std::string host_and_pid = word_after(text_of("PMIX_NAMESPACE"), "-", "@");
  return host_and_pid.substr(0, host_and_pid.rfind('-'));
}

/// Open MPI 4's mpirun draws 128 bits for each job. A key that was typed in, or made from the
/// job's number, is short or padded with zeros.
bool is_random_key(const std::string& key) {
  return key.size() >= 32 && key.find("00000000") == key.npos;
}

LaunchedJob open_mpi_job() {
  constexpr const char* key = "OMPI_MCA_orte_precondition_transports";
  LaunchedJob job = job_from("mpirun", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK",
                             "OMPI_COMM_WORLD_LOCAL_RANK");
  job.hosts = hosts_from(job, "OMPI_COMM_WORLD_LOCAL_SIZE");
  job.head = open_mpi_head();
  job.name = format_variables(
      {"PMIX_NAMESPACE", "OMPI_MCA_orte_hnp_uri", key, "OMPI_MCA_opal_precondition_transports"});
  job.name_is_secret = is_random_key(text_of(key));
  if (job.hosts == HostCount::one) job.name_on_host = format_variables({"PMIX_SERVER_TMPDIR"});
  if (job.name.empty() && job.name_on_host.empty())
    job.missing_name = "pass mpirun's PMIX_NAMESPACE on to each rank";
  return job;
}

std::string read_proc(int pid, const char* file) {
  const StandardDescriptorGuard guard;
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
LaunchedJob mpich_job() {
  LaunchedJob job = job_from("mpirun", "PMI_SIZE", "PMI_RANK", "MPI_LOCALRANKID");
  job.hosts = hosts_from(job, "MPI_LOCALNRANKS");
  const int proxy = ancestor_without("PMI_RANK");
  if (job.hosts == HostCount::several) {
    using namespace std::string_view_literals;
    job.name = word_after(read_proc(proxy, "cmdline"), "--control-port\0"sv, "\0"sv);
    job.head = job.name.substr(0, job.name.rfind(':'));
  } else if (proxy > 1) {
    // Process 1 is every orphan's parent, and each container's first.
    struct stat pid_namespace {};
    stat("/proc/self/ns/pid", &pid_namespace);
    job.name = concat("proxy ", proxy, " ", pid_namespace.st_ino);
  }
  if (job.name.empty())
    job.missing_name = "start each rank where it can see mpirun's proxy in /proc";
  return job;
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

LaunchedJob srun_job() {
  const char* size = is_set("SLURM_STEP_NUM_TASKS") ? "SLURM_STEP_NUM_TASKS" : "SLURM_NTASKS";
  LaunchedJob job = job_from("srun", size, "SLURM_PROCID", "SLURM_LOCALID");
  const int nodes = count_in("SLURM_STEP_NUM_NODES", 0);
  if (nodes != 1) job.hosts = nodes == 0 ? HostCount::unknown : HostCount::several;
  job.head = first_of_slurm_list(text_of("SLURM_STEP_NODELIST"));
  job.name = format_variables(
      {"SLURM_CLUSTER_NAME", "SLURM_JOB_ID", "SLURM_JOBID", "SLURM_STEP_ID", "SLURM_STEPID"});
  if (!is_set("SLURM_JOB_ID") && !is_set("SLURM_JOBID"))
    job.missing_name = "pass srun's SLURM_JOB_ID on to each rank";
  return job;
}

/// A batch script has a SLURM_PROCID too, but no step; an interactive shell's step is no number.
bool is_srun_task() {
  const char* step = is_set("SLURM_STEP_ID") ? "SLURM_STEP_ID" : "SLURM_STEPID";
  return is_set("SLURM_PROCID") && parse_number<int>(text_of(step)).value_or(-1) >= 0;
}

std::optional<LaunchedJob> mpirun_or_srun_job() {
  if (is_set("OMPI_COMM_WORLD_RANK")) return open_mpi_job();
  if (is_set("PMI_RANK") && is_set("MPI_LOCALRANKID")) return mpich_job();
  if (is_srun_task()) return srun_job();
  return std::nullopt;
}

/// Nothing if its variables are incomplete, since it has then not started these ranks.
std::optional<LaunchedJob> outer_job() {
  try {
    return mpirun_or_srun_job();
  } catch (const InvalidArgumentError&) {
    return std::nullopt;
  }
}

/// A script may have copied RANK and WORLD_SIZE from another launcher, which knows the job better.
/// That launcher may also have started only a share of it, as each of several `srun` steps does.
/// Then its names differ from rank to rank, even on one host.
void add_outer_job(LaunchedJob& job) {
  const std::optional<LaunchedJob> outer = outer_job();
  if (outer && outer->launch.size < job.launch.size && job.hosts != HostCount::one) return;
  const bool is_on_one_host = outer && outer->hosts == HostCount::one;
  const bool is_per_host = is_on_one_host || is_set("TORCHELASTIC_USE_AGENT_STORE");
  (is_per_host ? job.name_on_host : job.name) += format_variables({"PMIX_NAMESPACE"});
  if (!outer || outer->launch.size != job.launch.size || !outer->missing_name.empty()) return;
  if (is_on_one_host && job.hosts == HostCount::several) return;
  job.name += outer->name;
  job.name_on_host += outer->name_on_host;
  job.missing_name.clear();
  job.name_is_secret = outer->name_is_secret;
  // One node's tasks may still have a network namespace each.
  if (job.hosts == HostCount::unknown && !is_on_one_host) job.hosts = outer->hosts;
  if (job.head.empty()) job.head = outer->head;
}

}  // namespace

std::string text_of(const char* variable) {
  const char* value = std::getenv(variable);
  return value == nullptr ? "" : std::string{trimmed(value)};
}

std::optional<LaunchedJob> find_job() {
  if (is_set("ALLFOLD_RANK")) return allfold_run_job();
  if (!is_set("RANK") || !is_set("WORLD_SIZE")) return mpirun_or_srun_job();
  LaunchedJob job = torchrun_job();
  add_outer_job(job);
  return job;
}

// Only one job at a time can listen at the address, so a scheduler's jobs do not matter.
LaunchedJob job_at_address(const UniqueId& id, std::string head, int size, int rank) {
  const std::uint16_t port = server_address_of(id).port;
  return {.launch = {"NCCL_COMM_ID", size, rank, rank},
          .name = concat("address ", port),
          .is_named_by_head = true,
          .hosts = size == 1 ? HostCount::one : HostCount::unknown,
          .head = std::move(head),
          .port = port};
}

}  // namespace allfold::bootstrap
