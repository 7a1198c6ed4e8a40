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
