// Every way of making a communicator.
#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdlib>
#include <limits>
#include <string_view>
#include <vector>

#include "allfold/stand_in.hpp"
#include "allfold/system.hpp"
#include "entry.hpp"
#include "group.hpp"

namespace allfold::nccl {
namespace {

constexpr int most_ranks = 4096;

void check_count(const char* name, int count, int least, int most) {
  if (count < least || count > most)
    refuse(name, " is ", count, ", but must be from ", least, " to ", most);
}

/// As in NCCL, the variable wins. Only the start of `config` is read, which all versions share.
bool blocks(const ncclConfig_t* config, bool without_config = true) {
  if (config != nullptr) {
    check_initialized("config", config, offsetof(ncclConfig_t, blocking) + sizeof(int),
                      "NCCL_CONFIG_INITIALIZER");
    const int blocking = config->blocking;
    if (blocking != 0 && blocking != 1 && blocking != NCCL_CONFIG_UNDEF_INT)
      refuse("config's blocking is ", blocking, ", but must be 0 or 1");
  }
  const char* variable = std::getenv("NCCL_COMM_BLOCKING");
  const std::string_view forced = variable == nullptr ? "" : variable;
  if (forced == "0" || forced == "1") return forced == "1";
  return config == nullptr ? without_config : config->blocking != 0;
}

/// Empty if `config` has none, or is from a release before `commName`. After `blocks`.
std::string name_in(const ncclConfig_t* config) {
  constexpr unsigned first_version = NCCL_VERSION(2, 27, 0);
  if (config == nullptr || config->version < first_version ||
      config->size < offsetof(ncclConfig_t, commName) + sizeof config->commName ||
      config->commName == nullptr)
    return {};
  return FixedText<Options::most_name_bytes>::of(config->commName).str();
}

/// `parent`'s options, for a communicator that comes from it by way of another.
Options options_of(Comm& parent, const std::string& name) {
  Options options = parent.joined().options();
  options.name = name;
  return options;
}

/// Nulls the caller's handle first, so that it is null after any refusal.
ncclComm_t& cleared(const char* name, ncclComm_t* handle) {
  return required(name, handle) = nullptr;
}

UniqueId read_id(const char* name, const ncclUniqueId* id) {
  return std::bit_cast<UniqueId>(required(name, id));
}

/// The handle is there at once, so that another thread can abort the set-up. After this returns it
/// is never written again: a set-up that fails later leaves a communicator that says why.
ncclResult_t start(AsyncJob job, ncclComm_t& out) {
  announce();
  auto* const handle = make_handle(job.comm);
  out = handle;
  try {
    return submit_set_up(std::move(job));
  } catch (...) {
    drop_handle(handle);
    out = nullptr;
    throw;
  }
}

/// As in NCCL, a rank waits for ever unless the user has set a timeout, and a captured call matches
/// any other of its shape. Split, shrunk and grown communicators inherit both.
Options options_on(Device device) {
  stand_in_for(Library::nccl);
  Options options{.device = device, .check_capture_order = false};
  const char* timeout = std::getenv("ALLFOLD_TIMEOUT");
  if (timeout == nullptr || trimmed(timeout).empty())
    options.timeout = std::chrono::duration<double>{std::numeric_limits<double>::infinity()};
  return options;
}

AsyncJob joining(int size, int rank, const UniqueId& id, Device device, bool blocking,
                 const std::string& name = {}) {
  check_count("size", size, 1, most_ranks);
  if (rank < 0 || rank >= size) refuse("rank is ", rank, ", but the ranks are 0 to ", size - 1);
  const auto comm = std::make_shared<Comm>(blocking);
  Options options = options_on(device);
  options.name = name;
  return {.comm = comm, .blocking = blocking, .finish = [=] {
            comm->adopt(Communicator(size, rank, id, options));
          }};
}

ncclResult_t join(ncclComm_t& out, int size, int rank, const UniqueId& id,
                  const ncclConfig_t* config) {
  const bool blocking = blocks(config);
  return start(joining(size, rank, id, strict_default_device(), blocking, name_in(config)), out);
}

/// One id is enough. This process may be listening for another, which no rank will use.
UniqueId first_of(const ncclUniqueId* ids, int count) {
  const UniqueId first = read_id("ids", ids);
  for (int index = 1; index < count; ++index) {
    if (const UniqueId id = read_id("ids", ids + index); id != first) id.withdraw();
  }
  return first;
}

ncclResult_t join_all(ncclComm_t* out, int size, const int* devices) {
  check_count("size", size, 0, most_ranks);
  std::fill_n(&required("comms", out), size, nullptr);
  const bool on_gpus = strict_default_device().is_cuda();
  const UniqueId id = UniqueId::generate_local();
  std::vector<AsyncJob> jobs;
  jobs.reserve(size);
  for (int rank = 0; rank < size; ++rank) {
    const int gpu = devices == nullptr ? rank : devices[rank];
    jobs.push_back(joining(size, rank, id, on_gpus ? Device::cuda(gpu) : Device::cpu(), true));
  }
  announce();
  const bool queues = in_group();
  if (!queues) run_together(jobs);
  for (int rank = 0; rank < size; ++rank) {
    out[rank] = make_handle(jobs[rank].comm);
    if (queues) submit_set_up(jobs[rank]);
  }
  return ncclSuccess;
}

/// A job with no steps yet. As in NCCL, the parent decides whether it blocks.
AsyncJob child_job(ncclComm_t handle, const ncclConfig_t* config) {
  const CommPtr parent = find(handle);
  parent->idle();
  if (parent->phase() == Comm::NcclPhase::finalized)
    fail(ncclInvalidUsage, "comm has been finalized");
  return {std::make_shared<Comm>(blocks(config, parent->blocking())), parent, parent->blocking()};
}

bool is_revoked(const Comm& comm) { return comm.phase() == Comm::NcclPhase::revoked; }

ncclResult_t split(ncclComm_t handle, int color, int key, ncclComm_t& out,
                   const ncclConfig_t* config) {
  if (color < NCCL_SPLIT_NOCOLOR)
    refuse("color is ", color, ", but must be from 0 up, or NCCL_SPLIT_NOCOLOR");
  AsyncJob job = child_job(handle, config);
  const CommPtr parent = job.parent;
  const CommPtr child = job.comm;
  const std::string name = name_in(config);
  if (is_revoked(*parent)) {
    // A communicator that has failed can only be shrunk.
    job.prepare = [=] {
      child->adopt_bootstrap_comm(
          parent->joined().shrink({}, {.device = Device::cpu()}, {.check_retry = false}));
    };
    job.finish = [=] {
      child->adopt(child->bootstrap_comm().split(color, key, options_of(*parent, name)));
    };
  } else {
    job.finish = [=] { child->adopt(parent->joined().split(color, key, {.name = name})); };
  }
  return color == NCCL_SPLIT_NOCOLOR ? submit_set_up(std::move(job)) : start(std::move(job), out);
}

std::vector<int> read_exclusions(const int* exclude, int count, const Communicator& parent) {
  check_count("exclude_count", count, 0, parent.size());
  if (count > 0) required("exclude", exclude);
  std::vector<int> ranks(exclude, exclude + count);
  for (const int rank : ranks) {
    if (rank < 0 || rank >= parent.size())
      refuse("exclude holds ", rank, ", but the ranks are 0 to ", parent.size() - 1);
    if (rank == parent.rank())
      refuse("exclude holds ", rank, ", the caller; a rank that is dropped does not call this");
  }
  return ranks;
}

ncclResult_t shrink(ncclComm_t handle, const int* exclude, int count, ncclComm_t& out,
                    const ncclConfig_t* config, int flags) {
  if (flags != NCCL_SHRINK_DEFAULT && flags != NCCL_SHRINK_ABORT)
    refuse("flags is ", flags, ", not NCCL_SHRINK_DEFAULT or NCCL_SHRINK_ABORT");
  AsyncJob job = child_job(handle, config);
  job.finish = [parent = job.parent, child = job.comm, name = name_in(config),
                dropped = read_exclusions(exclude, count, job.parent->joined())] {
    child->adopt(parent->joined().shrink(dropped, {.name = name}));
  };
  // Callers poll the parent to learn how the shrink went, and must not find its cause there.
  job.parent->advance(Comm::NcclPhase::open, Comm::NcclPhase::shrunk);
  job.parent->release_streams();
  if (flags == NCCL_SHRINK_ABORT) job.parent->interrupt();
  return start(std::move(job), out);
}

/// For a `rest` that `shrink` made of `old`: throws if a rank was dropped.
void require_every_rank(const Communicator& rest, const Communicator& old) {
  if (rest.size() == old.size()) return;
  const std::vector<Survivor> survivors = rest.survivors();
  int lost = 0;
  while (lost < rest.size() && survivors[lost].old_rank == lost) ++lost;
  throw PeerLostError(concat("rank ", lost, " is lost; shrink comm before growing it"), {lost});
}

ncclResult_t grow(ncclComm_t handle, int size, const ncclUniqueId* id, int rank, ncclComm_t& out,
                  const ncclConfig_t* config) {
  if (handle == nullptr) return join(out, size, rank, read_id("id", id), config);
  AsyncJob job = child_job(handle, config);
  const CommPtr parent = job.parent;
  const CommPtr child = job.comm;
  const std::string name = name_in(config);
  const int old_size = parent->joined().size();
  if (rank != -1) refuse("rank is ", rank, ", but the ranks of comm keep theirs and pass -1");
  if (size <= old_size) refuse("size is ", size, ", but comm has ", old_size, " ranks already");
  check_count("size", size, old_size + 1, most_ranks);

  const auto own = id == nullptr ? std::nullopt : std::optional{read_id("id", id)};
  job.blocking = child->blocking();
  if (is_revoked(*parent)) {
    // A communicator that has failed can only be shrunk.
    job.prepare = [=] {
      child->adopt_bootstrap_comm(
          parent->joined().shrink({}, {.device = Device::cpu()}, {.check_retry = false}));
    };
    job.finish = [=] {
      require_every_rank(child->bootstrap_comm(), parent->joined());
      child->adopt(child->bootstrap_comm().grow(size, own, options_of(*parent, name)));
    };
    job.clean_up = [own] { own.value_or(UniqueId{}).withdraw(); };
  } else {
    job.finish = [=] { child->adopt(parent->joined().grow(size, own, {.name = name})); };
  }
  return start(std::move(job), out);
}

void generate_id(ncclUniqueId* id) {
  stand_in_for(Library::nccl);
  required("id", id) = std::bit_cast<ncclUniqueId>(UniqueId::generate());
}

/// With NCCL_COMM_ID, every rank may ask for the id and none need pass it on.
void generate_or_compute_id(ncclUniqueId* id) {
  const char* address = std::getenv("NCCL_COMM_ID");
  if (address == nullptr || *address == '\0') return generate_id(id);
  try {
    required("id", id) = std::bit_cast<ncclUniqueId>(UniqueId::from_address(address));
  } catch (const InvalidArgumentError& error) {
    refuse("NCCL_COMM_ID: ", error.what());
  }
}

}  // namespace
}  // namespace allfold::nccl

using namespace allfold::nccl;

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  return guarded(__func__, [&] { generate_or_compute_id(id); });
}
ALLFOLD_PROFILING_NAME(ncclGetUniqueId);

ncclResult_t ncclCommGetUniqueId(ncclComm_t comm, ncclUniqueId* id) {
  return guarded(__func__, [&] {
    find(comm)->joined();
    generate_id(id);
  });
}
ALLFOLD_PROFILING_NAME(ncclCommGetUniqueId);

ncclResult_t ncclCommInitRank(ncclComm_t* comm, int size, ncclUniqueId id, int rank) {
  return groupable(__func__, [&] {
    return join(cleared("comm", comm), size, rank, read_id("id", &id), nullptr);
  });
}
ALLFOLD_PROFILING_NAME(ncclCommInitRank);

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t* config) {
  return groupable(__func__, [&] {
    return join(cleared("comm", comm), size, rank, read_id("id", &id), config);
  });
}
ALLFOLD_PROFILING_NAME(ncclCommInitRankConfig);

ncclResult_t ncclCommInitRankScalable(ncclComm_t* comm, int size, int rank, int id_count,
                                      ncclUniqueId* ids, ncclConfig_t* config) {
  return groupable(__func__, [&] {
    ncclComm_t& out = cleared("comm", comm);
    check_count("id_count", id_count, 1, most_ranks);
    return join(out, size, rank, first_of(ids, id_count), config);
  });
}
ALLFOLD_PROFILING_NAME(ncclCommInitRankScalable);

ncclResult_t ncclCommInitAll(ncclComm_t* comms, int size, const int* devices) {
  return groupable(__func__, [&] { return join_all(comms, size, devices); });
}
ALLFOLD_PROFILING_NAME(ncclCommInitAll);

ncclResult_t ncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t* child,
                           ncclConfig_t* config) {
  return groupable(__func__,
                   [&] { return split(comm, color, key, cleared("child", child), config); });
}
ALLFOLD_PROFILING_NAME(ncclCommSplit);

ncclResult_t ncclCommShrink(ncclComm_t comm, int* exclude, int exclude_count, ncclComm_t* child,
                            ncclConfig_t* config, int flags) {
  return groupable(__func__, [&] {
    return shrink(comm, exclude, exclude_count, cleared("child", child), config, flags);
  });
}
ALLFOLD_PROFILING_NAME(ncclCommShrink);

ncclResult_t ncclCommGrow(ncclComm_t comm, int size, const ncclUniqueId* id, int rank,
                          ncclComm_t* child, ncclConfig_t* config) {
  return groupable(__func__,
                   [&] { return grow(comm, size, id, rank, cleared("child", child), config); });
}
ALLFOLD_PROFILING_NAME(ncclCommGrow);
