#include "call.hpp"

namespace allfold::python {
namespace {

using Any = nb::handle;

void all_reduce(CommunicatorHandle& self, Any sendbuf, Any recvbuf, Any op, Any stream) {
  CommunicatorCall call{self, stream};
  const ConstBuffer send = call.input(sendbuf);
  const Buffer recv = call.output(recvbuf);
  const ReduceOp how = call.op(op);
  call.run([&](Communicator& comm, Stream on) { comm.all_reduce(send, recv, how, on); });
}

double to_number(Any value, const char* name) {
  const double number = PyFloat_AsDouble(value.ptr());
  if (number == -1 && PyErr_Occurred() != nullptr) {
    if (PyErr_ExceptionMatches(PyExc_Exception) == 0) throw nb::python_error();
    PyErr_Clear();
    refuse(name, value, "a real number");
  }
  return number;
}

/// An array of one element converts to a number too, but NumPy's scalars have no length.
bool is_array(Any value) {
  return !PyFloat_Check(value.ptr()) && !PyUnicode_Check(value.ptr()) &&
         (nb::hasattr(value, "__len__") || nb::hasattr(value, "__dlpack__") ||
          nb::hasattr(value, "__cuda_array_interface__"));
}

void all_reduce_rms_norm(CommunicatorHandle& self, Any sendbuf, Any recvbuf, Any weight, Any eps,
                         Any residual, Any weight_offset, Any scale, Any row_scales, Any stream) {
  CommunicatorCall call{self, stream};
  const ConstBuffer send = call.real_buffer(sendbuf, "sendbuf", false);
  const Buffer recv = call.real_buffer(recvbuf, "recvbuf", true);
  RmsNorm norm{.weight = call.real_buffer(weight, "weight", false),
               .eps = to_number(eps, "eps"),
               .weight_offset = to_number(weight_offset, "weight_offset")};
  if (!residual.is_none()) norm.residual = call.real_buffer(residual, "residual", true);
  if (!row_scales.is_none()) norm.row_scales = call.real_buffer(row_scales, "row_scales", true);
  if (!scale.is_none()) {
    if (is_array(scale)) {
      norm.scale = ConstBuffer{call.real_buffer(scale, "scale", false)};
    } else {
      norm.scale = to_number(scale, "scale");
    }
  }
  call.run([&](Communicator& comm, Stream on) { comm.all_reduce_rms_norm(send, recv, norm, on); });
}

void reduce(CommunicatorHandle& self, Any sendbuf, Any recvbuf, Any op, Any root, Any stream) {
  CommunicatorCall call{self, stream};
  const int to = to_int(root, "root");
  const ConstBuffer send = call.input(sendbuf);
  const Buffer recv = to == self.comm.rank() ? call.output(recvbuf) : Buffer{};
  const ReduceOp how = call.op(op);
  call.run([&](Communicator& comm, Stream on) { comm.reduce(send, recv, how, to, on); });
}

void reduce_scatter(CommunicatorHandle& self, Any sendbuf, Any recvbuf, Any op, Any counts,
                    Any offsets, Any stream) {
  CommunicatorCall call{self, stream};
  const ConstBuffer send = call.input(sendbuf);
  const Buffer recv = call.output(recvbuf);
  const ReduceOp how = call.op(op);
  if (counts.is_none() && offsets.is_none()) {
    call.run([&](Communicator& comm, Stream on) { comm.reduce_scatter(send, recv, how, on); });
    return;
  }
  const PieceLists cut = call.pieces(counts, offsets);
  call.run([&](Communicator& comm, Stream on) { comm.reduce_scatter(send, cut, recv, how, on); });
}

void all_gather(CommunicatorHandle& self, Any sendbuf, Any recvbuf, Any counts, Any offsets,
                Any stream) {
  CommunicatorCall call{self, stream};
  const ConstBuffer send = call.input(sendbuf);
  const Buffer recv = call.output(recvbuf);
  if (counts.is_none() && offsets.is_none()) {
    call.run([&](Communicator& comm, Stream on) { comm.all_gather(send, recv, on); });
    return;
  }
  const PieceLists cut = call.pieces(counts, offsets);
  call.run([&](Communicator& comm, Stream on) { comm.all_gather(send, recv, cut, on); });
}

void gather(CommunicatorHandle& self, Any sendbuf, Any recvbuf, Any root, Any stream) {
  CommunicatorCall call{self, stream};
  const int to = to_int(root, "root");
  const ConstBuffer send = call.input(sendbuf);
  const Buffer recv = to == self.comm.rank() ? call.output(recvbuf) : Buffer{};
  call.run([&](Communicator& comm, Stream on) { comm.gather(send, recv, to, on); });
}

void scatter(CommunicatorHandle& self, Any sendbuf, Any recvbuf, Any root, Any stream) {
  CommunicatorCall call{self, stream};
  const int from = to_int(root, "root");
  const ConstBuffer send = from == self.comm.rank() ? call.input(sendbuf) : ConstBuffer{};
  const Buffer recv = call.output(recvbuf);
  call.run([&](Communicator& comm, Stream on) { comm.scatter(send, recv, from, on); });
}

void broadcast(CommunicatorHandle& self, Any sendbuf, Any recvbuf, Any root, Any stream) {
  CommunicatorCall call{self, stream};
  const int from = to_int(root, "root");
  const ConstBuffer send = from == self.comm.rank() ? call.input(sendbuf) : ConstBuffer{};
  const Buffer recv = call.output(recvbuf);
  call.run([&](Communicator& comm, Stream on) { comm.broadcast(send, recv, from, on); });
}

void all_to_all(CommunicatorHandle& self, Any sendbuf, Any recvbuf, Any stream) {
  CommunicatorCall call{self, stream};
  const ConstBuffer send = call.input(sendbuf);
  const Buffer recv = call.output(recvbuf);
  call.check_even_pieces(send, self.comm.size());
  call.run([&](Communicator& comm, Stream on) { comm.all_to_all(send, recv, on); });
}

void all_to_all_uneven(CommunicatorHandle& self, Any sendbuf, Any recvbuf, Any send_counts,
                       Any recv_counts, Any send_offsets, Any recv_offsets, Any stream) {
  CommunicatorCall call{self, stream};
  const ConstBuffer send = call.input(sendbuf);
  const Buffer recv = call.output(recvbuf);
  const PieceLists from = call.pieces(send_counts, send_offsets, "send_");
  const PieceLists to = call.pieces(recv_counts, recv_offsets, "recv_");
  call.run([&](Communicator& comm, Stream on) { comm.all_to_all(send, from, recv, to, on); });
}

void barrier(CommunicatorHandle& self, Any stream) {
  CommunicatorCall{self, stream}.run([](Communicator& comm, Stream on) { comm.barrier(on); });
}

void send(CommunicatorHandle& self, Any sendbuf, Any peer, Any stream) {
  CommunicatorCall call{self, stream};
  const int to = to_int(peer, "peer");
  const ConstBuffer data = call.input(sendbuf);
  call.run([&](Communicator& comm, Stream on) { comm.send(data, to, on); });
}

void recv(CommunicatorHandle& self, Any recvbuf, Any peer, Any stream) {
  CommunicatorCall call{self, stream};
  const int from = to_int(peer, "peer");
  const Buffer data = call.output(recvbuf);
  call.run([&](Communicator& comm, Stream on) { comm.recv(data, from, on); });
}

/// Binds `method`, whose arguments may be any object, None too.
template <class... Arguments>
void define(nb::class_<CommunicatorHandle>& type, const char* name,
            void (*method)(CommunicatorHandle&, Arguments...)) {
  type.def(name, method, (static_cast<void>(sizeof(Arguments)), nb::arg().none())...);
}

}  // namespace

void bind_collectives(nb::class_<CommunicatorHandle>& type) {
  define(type, "all_reduce", all_reduce);
  define(type, "all_reduce_rms_norm", all_reduce_rms_norm);
  define(type, "reduce", reduce);
  define(type, "reduce_scatter", reduce_scatter);
  define(type, "all_gather", all_gather);
  define(type, "gather", gather);
  define(type, "scatter", scatter);
  define(type, "broadcast", broadcast);
  define(type, "all_to_all", all_to_all);
  define(type, "all_to_all_uneven", all_to_all_uneven);
  define(type, "barrier", barrier);
  define(type, "send", send);
  define(type, "recv", recv);
}

}  // namespace allfold::python
