// Live jobs and statistics, as dictionaries.
#include "allfold/status.hpp"

#include <nanobind/ndarray.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "call.hpp"

namespace allfold::python {
namespace {

nb::dict to_dict(const CallRecord& call) {
  nb::dict fields;
  fields["number"] = call.number;
  fields["description"] = call.description;
  return fields;
}

nb::dict to_dict(const RankStatistics& statistics, int rank, int global_rank) {
  nb::dict fields;
  fields["rank"] = rank;
  fields["global_rank"] = global_rank;
  fields["calls"] = statistics.calls;
  fields["bytes"] = statistics.bytes;
  fields["waiting_seconds"] = statistics.waiting_seconds;
  fields["arrived_last"] = statistics.arrived_last;
  fields["late_seconds"] = statistics.late_seconds;
  fields["slowdown"] = statistics.slowdown;
  return fields;
}

nb::dict to_dict(const RankStatus& rank, const RankStatistics& statistics) {
  nb::dict fields = to_dict(statistics, rank.rank, rank.global_rank);
  fields["host"] = rank.host;
  fields["host_name"] = to_text(rank.host_name);
  fields["own_pid"] = rank.own_pid;
  fields["pid"] = rank.pid != 0 ? nb::cast(rank.pid) : nb::none();
  fields["device"] = rank.device;
  fields["state"] = rank.state;
  fields["waiting_in"] = rank.waiting_in ? nb::object{to_dict(*rank.waiting_in)} : nb::none();
  fields["waited_seconds"] = rank.waited_seconds;
  fields["waiting_for"] = rank.waiting_for;
  nb::list calls;
  for (const CallRecord& call : rank.last_calls) calls.append(to_dict(call));
  fields["last_calls"] = calls;
  return fields;
}

void add_verdict(nb::dict& fields, const Statistics& statistics) {
  nb::list links;
  for (const LinkStatistics& link : statistics.links) {
    nb::dict own;
    own["from_host"] = link.from_host;
    own["to_host"] = link.to_host;
    own["bytes"] = link.bytes;
    own["waiting_seconds"] = link.waiting_seconds;
    own["is_slow"] = link.is_slow;
    links.append(own);
  }
  fields["stragglers"] = statistics.stragglers;
  fields["links"] = links;
}

nb::list jobs() {
  nb::list all;
  for (const JobStatus& job : without_gil(live_jobs)) {
    nb::list ranks;
    for (const RankStatus& rank : job.ranks)
      ranks.append(to_dict(rank, job.statistics.ranks[rank.rank]));
    nb::dict fields;
    fields["name"] = job.name;
    fields["group"] = to_text(job.group);
    fields["parent"] = job.parent.empty() ? nb::none() : nb::cast(job.parent);
    fields["job"] = job.job;
    fields["is_used"] = job.is_used;
    fields["error"] = job.error.empty() ? nb::none() : to_text(job.error);
    add_verdict(fields, job.statistics);
    fields["ranks"] = ranks;
    all.append(fields);
  }
  return all;
}

template <class Number>
using Column = nb::ndarray<const Number, nb::ndim<1>, nb::device::cpu>;

std::vector<double> slowdowns(int size, const Column<std::int64_t>& ranks,
                              const Column<double>& seconds, const Column<double>& times) {
  std::vector<Delay> delays(std::min({ranks.size(), seconds.size(), times.size()}));
  for (std::size_t i = 0; i < delays.size(); ++i)
    delays[i] = {static_cast<int>(ranks(i)), seconds(i), times(i)};
  return find_slowdowns(size, delays);
}

}  // namespace

nb::dict statistics_of(const Communicator& comm) {
  const Statistics statistics = without_gil([&] { return comm.statistics(); });
  nb::list ranks;
  for (int rank = 0; rank < comm.size(); ++rank)
    ranks.append(to_dict(statistics.ranks[rank], rank, comm.global_rank_of(rank)));
  nb::dict fields;
  fields["rank"] = comm.rank();
  fields["ranks"] = ranks;
  add_verdict(fields, statistics);
  return fields;
}

void bind_status(nb::module_& module) {
  module.def("live_jobs", jobs).def("find_slowdowns", slowdowns);
  module.def("statistics_of", [](const nb::capsule& held) {
    void* const comm = PyCapsule_GetPointer(held.ptr(), "allfold.Communicator");
    if (comm == nullptr) throw nb::python_error();
    return statistics_of(*static_cast<const Communicator*>(comm));
  });
}

}  // namespace allfold::python
