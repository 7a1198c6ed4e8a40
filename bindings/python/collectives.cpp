#include "call.hpp"

namespace allfold::python {
namespace {

using Any = nb::handle;

/// The arguments of a reduction over parts. Either buffer may be None.
struct PartsArguments {
  PartsArguments(CommunicatorCall& call, Any sendbuf, Any recvbuf, Any op, std::vector<int> parts)
      : counts(std::move(parts)) {
    // The operator belongs to the input's type, for which the output's stands in.
    const bool has_input = !sendbuf.is_none() || recvbuf.is_none();
    if (has_input) {
      send = call.input(sendbuf);
      how = call.op(op);
    }
    if (!recvbuf.is_none()) recv = call.output(recvbuf);
    if (!has_input) how = call.op(op);
  }

  std::vector<int> counts;
  ConstBuffer send;
  Buffer recv;
  ReduceOp how;
};

void all_reduce(CommunicatorHandle& self, Any sendbuf, Any recvbuf, Any op, Any parts, Any stream) {
  CommunicatorCall call{self, stream};
  if (!parts.is_none()) {
    const PartsArguments its(call, sendbuf, recvbuf, op, call.parts(parts));
    return call.run([&](Communicator& comm, Stream on) {
      comm.all_reduce(its.send, Parts{its.counts}, its.recv, its.how, on);
    });
  }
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
                         Any residual, Any weight_offset, Any scale, Any row_scales, Any parts,
                         Any stream) {
  CommunicatorCall call{self, stream};
  const bool has_input = parts.is_none() || !sendbuf.is_none();
  const ConstBuffer send = has_input ? call.real_buffer(sendbuf, "sendbuf", false) : Buffer{};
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
  if (parts.is_none()) {
    call.run(
        [&](Communicator& comm, Stream on) { comm.all_reduce_rms_norm(send, recv, norm, on); });
    return;
  }
  const std::vector<int> counts = call.parts(parts);
  call.run([&](Communicator& comm, Stream on) {
    comm.all_reduce_rms_norm(send, Parts{counts}, recv, norm, on);
  });
}

/// For a rank that has no parts and no output, whose input's shape is that of no parts.
std::size_t length_of_a_part(Any sendbuf) {
  const nb::tuple shape{nb::getattr(sendbuf, "shape", nb::tuple{})};
  if (shape.size() < 2 || nb::cast<std::size_t>(shape[0]) != 0) {
    throw InvalidArgumentError(
        "reduce: this rank has no parts and no recvbuf, so it cannot tell their length; pass a "
        "recvbuf, or a sendbuf of shape (0, length)");
  }
  std::size_t length = 1;
  for (std::size_t axis = 1; axis < shape.size(); ++axis)
    length *= nb::cast<std::size_t>(shape[axis]);
  return length;
}

void reduce_parts(CommunicatorHandle& self, Any sendbuf, Any recvbuf, Any op, int root, Any parts,
                  Any stream) {
  CommunicatorCall call{self, stream};
  const int rank = self.comm.rank();
  std::vector<int> counts = call.parts(parts);
  const bool has_parts = counts[rank] != 0;
  PartsArguments its(call, sendbuf, rank != root && has_parts ? nb::none() : nb::borrow(recvbuf),
                     op, std::move(counts));
  if (rank != root && !has_parts && recvbuf.is_none())
    its.recv = {nullptr, length_of_a_part(sendbuf) * (call.is_complex() ? 2 : 1), its.send.type};
  call.run([&](Communicator& comm, Stream on) {
    comm.reduce(its.send, Parts{its.counts}, its.recv, its.how, root, on);
  });
}

void reduce(CommunicatorHandle& self, Any sendbuf, Any recvbuf, Any op, Any root, Any parts,
            Any stream) {
  const int to = to_int(root, "root");
  if (!parts.is_none()) return reduce_parts(self, sendbuf, recvbuf, op, to, parts, stream);
  CommunicatorCall call{self, stream};
  const ConstBuffer send = call.input(sendbuf);
  const Buffer recv = to == self.comm.rank() ? call.output(recvbuf) : Buffer{};
  const ReduceOp how = call.op(op);
  call.run([&](Communicator& comm, Stream on) { comm.reduce(send, recv, how, to, on); });
}

void reduce_scatter(CommunicatorHandle& self, Any sendbuf, Any recvbuf, Any op, Any counts,
                    Any offsets, Any parts, Any stream) {
  CommunicatorCall call{self, stream};
  if (!parts.is_none()) {
    const PartsArguments its(call, sendbuf, recvbuf, op, call.parts(parts));
    const bool is_even = counts.is_none() && offsets.is_none();
    const PieceLists cut = is_even ? PieceLists{} : call.pieces(counts, offsets);
    return call.run([&](Communicator& comm, Stream on) {
      const Parts dealt{its.counts};
      is_even ? comm.reduce_scatter(its.send, dealt, its.recv, its.how, on)
              : comm.reduce_scatter(its.send, dealt, cut, its.recv, its.how, on);
    });
  }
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

void check_equal(CommunicatorHandle& self, Any buffer, Any stream) {
  CommunicatorCall call{self, stream};
  const ConstBuffer data = call.input(buffer, "buffer");
  call.run([&](Communicator& comm, Stream on) { comm.check_equal(data, on); });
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
  define(type, "check_equal", check_equal);
  define(type, "send", send);
  define(type, "recv", recv);
}

}  // namespace allfold::python
