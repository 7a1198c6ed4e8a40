// The communicator's calls: each checks its arguments and becomes a plain description.
#include "allfold/communicator.hpp"
#include "comm/call_builder.hpp"
#include "comm/fused_norm.hpp"

namespace allfold {

using comm::CallBuilder;

comm::CommunicatorState& Communicator::state() const {
  if (!state_) throw UsageError("this communicator holds no rank");
  return *state_;
}

[[gnu::flatten]] void Communicator::all_reduce(ConstBuffer send, Buffer recv, const ReduceOp& op,
                                               Stream stream) {
  CallBuilder builder(state(), CallKind::all_reduce, stream);
  builder.set_buffers(send, recv);
  builder.set_whole();
  builder.check.reduction(op, builder.call);
  builder.submit();
}

void Communicator::all_reduce_rms_norm(ConstBuffer send, Buffer recv, const RmsNorm& norm,
                                       Stream stream) {
  CallBuilder builder(state(), CallKind::all_reduce_rms_norm, stream);
  builder.send.buffer = send;
  builder.recv.buffer = recv;
  comm::submit_fused_norm(builder, norm, nullptr);
}

void Communicator::reduce(ConstBuffer send, Buffer recv, const ReduceOp& op, int root,
                          Stream stream) {
  CallBuilder builder(state(), CallKind::reduce, stream);
  const bool is_root = builder.set_root(root);
  builder.set_buffers(send, is_root ? recv : Buffer{});
  builder.call.count = send.count;
  if (is_root) builder.set_whole();
  builder.check.reduction(op, builder.call);
  builder.submit();
}

[[gnu::flatten]] void Communicator::reduce_scatter(ConstBuffer send, Buffer recv,
                                                   const ReduceOp& op, Stream stream) {
  CallBuilder builder(state(), CallKind::reduce_scatter, stream);
  builder.set_buffers(send, recv);
  builder.set_even(builder.send, builder.recv);
  builder.check.reduction(op, builder.call);
  builder.submit();
}

void Communicator::reduce_scatter(ConstBuffer send, Pieces pieces, Buffer recv, const ReduceOp& op,
                                  Stream stream) {
  CallBuilder builder(state(), CallKind::reduce_scatter_uneven, stream);
  builder.set_buffers(send, recv);
  std::vector<Extent> extents = builder.set_uneven(builder.send, pieces, builder.recv);
  if (builder.call.in_place) builder.check.disjoint("pieces", extents);
  builder.set_pieces(std::move(extents), {});
  builder.check.reduction(op, builder.call);
  builder.submit();
}

[[gnu::flatten]] void Communicator::all_gather(ConstBuffer send, Buffer recv, Stream stream) {
  CallBuilder builder(state(), CallKind::all_gather, stream);
  builder.set_buffers(send, recv);
  builder.set_even(builder.recv, builder.send);
  builder.submit();
}

void Communicator::all_gather(ConstBuffer send, Buffer recv, Pieces pieces, Stream stream) {
  CallBuilder builder(state(), CallKind::all_gather_uneven, stream);
  builder.set_buffers(send, recv);
  std::vector<Extent> extents = builder.set_uneven(builder.recv, pieces, builder.send);
  builder.check.disjoint("pieces", extents);
  builder.set_pieces({}, std::move(extents));
  builder.submit();
}

void Communicator::gather(ConstBuffer send, Buffer recv, int root, Stream stream) {
  CallBuilder builder(state(), CallKind::gather, stream);
  const bool is_root = builder.set_root(root);
  builder.set_buffers(send, is_root ? recv : Buffer{});
  builder.call.count = send.count;
  if (is_root) builder.set_even(builder.recv, builder.send);
  builder.submit();
}

void Communicator::scatter(ConstBuffer send, Buffer recv, int root, Stream stream) {
  CallBuilder builder(state(), CallKind::scatter, stream);
  const bool is_root = builder.set_root(root);
  builder.set_buffers(is_root ? send : ConstBuffer{}, recv);
  builder.call.count = recv.count;
  if (is_root) builder.set_even(builder.send, builder.recv);
  builder.submit();
}

[[gnu::flatten]] void Communicator::broadcast(ConstBuffer send, Buffer recv, int root,
                                              Stream stream) {
  CallBuilder builder(state(), CallKind::broadcast, stream);
  const bool is_root = builder.set_root(root);
  builder.set_buffers(is_root ? send : ConstBuffer{}, recv);
  builder.call.count = recv.count;
  if (is_root) builder.set_whole();
  builder.submit();
}

[[gnu::flatten]] void Communicator::all_to_all(ConstBuffer send, Buffer recv, Stream stream) {
  CallBuilder builder(state(), CallKind::all_to_all, stream);
  builder.set_buffers(send, recv);
  builder.set_whole();
  builder.call.count = builder.check.share(builder.send);
  builder.submit();
}

void Communicator::all_to_all(ConstBuffer send, Pieces send_pieces, Buffer recv, Pieces recv_pieces,
                              Stream stream) {
  CallBuilder builder(state(), CallKind::all_to_all_uneven, stream);
  const comm::ArgumentChecks& check = builder.check;
  builder.set_buffers(send, recv);
  std::vector<Extent> input = check.extents("send_pieces", send_pieces, builder.send);
  std::vector<Extent> output = check.extents("recv_pieces", recv_pieces, builder.recv);
  check.disjoint("recv_pieces", output);
  if (input[builder.rank].count != output[builder.rank].count) {
    check.refuse("send_pieces has ", input[builder.rank].count,
                 " elements for this rank itself, but recv_pieces has ",
                 output[builder.rank].count);
  }
  builder.call.in_place = check.in_place(builder.send, builder.recv, 0);
  if (builder.call.in_place && input != output) {
    check.refuse("recv at ", recv.data, " overlaps send, so recv_pieces must equal send_pieces");
  }
  builder.set_pieces(std::move(input), std::move(output));
  builder.submit();
}

[[gnu::flatten]] void Communicator::barrier(Stream stream) {
  CallBuilder(state(), CallKind::barrier, stream).submit();
}

[[gnu::flatten]] void Communicator::send(ConstBuffer data, int peer, Stream stream) {
  CallBuilder builder(state(), CallKind::send, stream);
  builder.set_peer(peer);
  builder.send.name = "data";
  builder.set_buffers(data, {});
  builder.call.count = data.count;
  builder.submit();
}

[[gnu::flatten]] void Communicator::recv(Buffer data, int peer, Stream stream) {
  CallBuilder builder(state(), CallKind::recv, stream);
  builder.set_peer(peer);
  builder.recv.name = "data";
  builder.set_buffers({}, data);
  builder.call.count = data.count;
  builder.submit();
}

}  // namespace allfold
