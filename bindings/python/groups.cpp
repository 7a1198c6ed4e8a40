// Groups, and the lives of the objects that their calls use.
#include <nanobind/stl/optional.h>

#include <chrono>
#include <optional>
#include <utility>
#include <vector>

#include "allfold/group.hpp"
#include "allfold/stand_in.hpp"
#include "call.hpp"

namespace allfold::python {
namespace {

/// The list of what this thread's open group uses. A raw pointer: threads end without the GIL.
thread_local PyObject* held_by_group = nullptr;

struct RunningGroup {
  Request request;
  nb::object held;
};

/// Never destroyed, so that calls which still run at exit keep their buffers.
std::vector<RunningGroup>& running() {
  static auto* all = new std::vector<RunningGroup>;
  return *all;
}

/// Returns how many requests still run.
std::size_t release_finished() {
  // Releasing an object can run any code, this function included, so that comes last.
  std::vector<RunningGroup> before = std::exchange(running(), {});
  for (RunningGroup& each : before) {
    if (!Adapter::is_done(each.request)) running().push_back(std::move(each));
  }
  return running().size();
}

/// The same, but so seldom among many requests that the cost for each stays constant.
void release_some_finished() {
  constexpr std::size_t requests_per_call = 16;
  static std::size_t calls = 0;
  if (++calls * requests_per_call < running().size()) return;
  calls = 0;
  release_finished();
}

/// What the group holds, if the next end is its outermost.
nb::object take_if_outermost() {
  return group_depth() == 1 ? nb::steal(std::exchange(held_by_group, nullptr)) : nb::object{};
}

void end() {
  const nb::object held = take_if_outermost();
  without_gil(group_end);
}

Request end_async() {
  release_some_finished();
  nb::object held = take_if_outermost();
  Request request = without_gil(group_end_async);
  running().push_back({request, std::move(held)});
  return request;
}

void discard() {
  const nb::object held = take_if_outermost();
  without_gil(group_discard);
}

bool wait(const Request& request, std::optional<double> seconds) {
  return without_gil([&] {
    if (seconds) return request.wait_for(std::chrono::duration<double>{*seconds});
    request.wait();
    return true;
  });
}

}  // namespace

void hold_for_group(nb::handle object) {
  if (held_by_group == nullptr) held_by_group = nb::list{}.release().ptr();
  nb::borrow<nb::list>(held_by_group).append(object);
}

void bind_groups(nb::module_& module) {
  nb::class_<Request>(module, "RequestHandle")
      .def("done", &Request::done)
      .def("wait", wait, nb::arg().none());
  module.def("group_start", group_start)
      .def("group_end", end)
      .def("group_end_async", end_async)
      .def("group_discard", discard)
      .def("group_depth", group_depth)
      .def("release_finished", release_finished)
      .def("release_some_finished", release_some_finished);
}

}  // namespace allfold::python
