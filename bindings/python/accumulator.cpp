#include "allfold/accumulator.hpp"

#include <mutex>
#include <optional>

#include "allfold/group.hpp"
#include "call.hpp"

namespace allfold::python {
namespace {

using Any = nb::handle;

/// The object behind `allfold.Accumulator`.
class AccumulatorHandle {
 public:
  AccumulatorHandle(CommunicatorHandle& rank, std::size_t count, Any code, Any op, Any parts)
      : rank_(nb::find(rank)), code_(nb::borrow(code)) {
    CommunicatorCall call = begin(nb::none());
    const ReduceOp how = call.op(op);
    const std::vector<int> counts = call.parts(parts);
    if (!call.owners().empty()) scalar_owner_ = call.owners()[0];
    const std::size_t elements = count * (call.is_complex() ? 2 : 1);
    without_gil([&] {
      accumulator_.emplace(rank.comm, Parts{counts}, elements, call.element_type(), how);
    });
  }
  AccumulatorHandle(const AccumulatorHandle&) = delete;
  AccumulatorHandle& operator=(const AccumulatorHandle&) = delete;
  /// Freeing GPU memory can wait.
  ~AccumulatorHandle() {
    const nb::error_scope pending_exception;
    without_gil([this] { accumulator_.reset(); });
    if (PyErr_Occurred() != nullptr) PyErr_WriteUnraisable(nullptr);
  }

  [[nodiscard]] int missing() {
    const auto locked = lock();
    return accumulator_->missing();
  }
  [[nodiscard]] std::size_t bytes() const { return accumulator_->bytes(); }
  void reset() {
    const auto locked = lock();
    accumulator_->reset();
  }

  void add(Any part, Any stream) {
    CommunicatorCall call = begin(stream);
    const ConstBuffer buffer = call.input(part, "part");
    const Stream on = call.stream();
    const auto locked = lock();
    without_gil([&] { accumulator_->add(buffer, on); });
  }

  void all_reduce(Any recvbuf, Any stream) {
    CommunicatorCall call = begin(stream);
    const Buffer recv = call.output(recvbuf);
    finish(call, [&](Stream on) { accumulator_->all_reduce(recv, on); });
  }

  void reduce(Any recvbuf, Any root, Any stream) {
    CommunicatorCall call = begin(stream);
    const int to = to_int(root, "root");
    const Buffer recv = to == rank().comm.rank() ? call.output(recvbuf) : Buffer{};
    finish(call, [&](Stream on) { accumulator_->reduce(recv, to, on); });
  }

  void reduce_scatter(Any recvbuf, Any counts, Any offsets, Any stream) {
    CommunicatorCall call = begin(stream);
    const Buffer recv = call.output(recvbuf);
    if (counts.is_none() && offsets.is_none())
      return finish(call, [&](Stream on) { accumulator_->reduce_scatter(recv, on); });
    const PieceLists cut = call.pieces(counts, offsets);
    finish(call, [&](Stream on) { accumulator_->reduce_scatter(cut, recv, on); });
  }

 private:
  [[nodiscard]] CommunicatorHandle& rank() const { return nb::cast<CommunicatorHandle&>(rank_); }

  [[nodiscard]] CommunicatorCall begin(Any stream) const {
    CommunicatorCall call{rank(), stream};
    call.expect(code_);
    return call;
  }

  [[nodiscard]] std::unique_lock<std::mutex> lock() {
    std::unique_lock locked(mutex_, std::try_to_lock);
    if (!locked) throw UsageError("another thread is in a call on this accumulator");
    return locked;
  }

  template <class Work>
  void finish(CommunicatorCall& call, const Work& work) {
    const auto locked = lock();
    call.run([&](Communicator& /*comm*/, Stream on) { work(on); });
    if (group_depth() != 0 && scalar_owner_) hold_for_group(scalar_owner_);
  }

  nb::object rank_;
  nb::object code_;
  nb::object scalar_owner_;
  std::mutex mutex_;
  std::optional<Accumulator> accumulator_;
};

}  // namespace

void bind_accumulator(nb::module_& module) {
  const auto any = nb::arg().none();
  nb::class_<AccumulatorHandle>(module, "AccumulatorHandle")
      .def(nb::init<CommunicatorHandle&, std::size_t, Any, Any, Any>(), nb::arg(), nb::arg(), any,
           any, any)
      .def("add", &AccumulatorHandle::add, any, any)
      .def("missing", &AccumulatorHandle::missing)
      .def("bytes", &AccumulatorHandle::bytes)
      .def("reset", &AccumulatorHandle::reset)
      .def("all_reduce", &AccumulatorHandle::all_reduce, any, any)
      .def("reduce", &AccumulatorHandle::reduce, any, any, any)
      .def("reduce_scatter", &AccumulatorHandle::reduce_scatter, any, any, any, any);
}

}  // namespace allfold::python
