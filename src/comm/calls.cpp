// The communicator's calls: each checks its arguments and becomes a plain description.
#include "allfold/communicator.hpp"
#include "comm/arguments.hpp"
#include "comm/fused_norm.hpp"
#include "comm/state.hpp"
#include "util/math.hpp"

namespace allfold {
namespace {

using comm::Argument;

/// A call while its arguments are being checked. A side that this rank ignores stays empty.
struct CallBuilder {
  CallBuilder(comm::CommunicatorState& state, CallKind kind, Stream stream)
      : state(state), rank(state.rank()), check(kind, state.size()) {
    call.kind = kind;
    call.stream = stream;
  }

  /// True on the root.
  bool set_root(int root) {
    check.rank("root", root);
    call.root = root;
    detail = root;
    return root == rank;
  }

  void set_peer(int peer) {
    check.rank("peer", peer);
    call.peer = peer;
    detail = peer;
  }

  void set_buffers(const ConstBuffer& from, const ConstBuffer& to) {
    // Field by field: one wide load of what the caller has just stored would stall.
    send.buffer = {from.data, from.count, from.type};
    recv.buffer = {to.data, to.count, to.type};
    call.type = check.pair(send, recv);
  }

  /// For a call in which the buffers are equally long.
  void set_whole() {
    check.same_count(send, recv);
    call.count = send.buffer.count;
    call.in_place = check.in_place(send, recv, 0);
  }

  /// For a call in which `whole` holds a piece for each rank, and `piece` is this rank's.
  void set_even(const Argument& whole, const Argument& piece) {
    check.one_piece_each(whole, piece);
    call.count = piece.buffer.count;
    call.in_place = check.in_place(whole, piece, rank * call.count);
  }

  std::vector<Extent> set_uneven(const Argument& whole, Pieces pieces, const Argument& piece) {
    std::vector<Extent> extents = check.extents("pieces", pieces, whole);
    if (extents[rank].count != piece.buffer.count) {
      check.refuse(piece.name, " has ", piece.buffer.count, " elements, but pieces gives rank ",
                   rank, " ", extents[rank].count);
    }
    for (const Extent& extent : extents) {
      call.count = std::max(call.count, extent.count);
      uneven_total += extent.count;
      detail = mix_into(detail, extent.count);
    }
    call.in_place = check.in_place(whole, piece, extents[rank].offset);
    return extents;
  }

  void set_pieces(std::vector<Extent> input, std::vector<Extent> output) {
    call.uneven = comm::or_resource_error([&] {
      return std::make_shared<UnevenPieces>(UnevenPieces{std::move(input), std::move(output)});
    });
  }

  [[gnu::always_inline]] void submit() {
    submit(Signature::make(call.kind, call.type, call.op, detail,
                           call.uneven ? uneven_total : call.count));
  }

  [[gnu::always_inline]] void submit(Signature signature) {
    call.input = static_cast<const std::byte*>(send.buffer.data);
    call.output = static_cast<std::byte*>(const_cast<void*>(recv.buffer.data));
    call.signature = signature;
    comm::or_resource_error([&] { state.submit(call, send, recv); });
  }

  comm::CommunicatorState& state;
  int rank;
  comm::ArgumentChecks check;
  Argument send{"send"};
  Argument recv{"recv"};
  std::uint64_t detail = 0;
  std::size_t uneven_total = 0;
  Call call;
};

}  // namespace

comm::CommunicatorState& Communicator::state() const {
  if (!state_) throw UsageError("this communicator holds no rank");
  return *state_;
}

void Communicator::all_reduce(ConstBuffer send, Buffer recv, const ReduceOp& op, Stream stream) {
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
  const FusedNorm fused = comm::check_fused_norm(builder.check, builder.send, builder.recv, norm);
  Call& call = builder.call;
  call.type = fused.type;
  call.count = send.count;
  call.in_place = builder.send.overlaps(builder.recv);
  call.norm = comm::or_resource_error([&] { return std::make_shared<const FusedNorm>(fused); });
  builder.submit(signature_of(fused));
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

void Communicator::reduce_scatter(ConstBuffer send, Buffer recv, const ReduceOp& op,
                                  Stream stream) {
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

void Communicator::all_gather(ConstBuffer send, Buffer recv, Stream stream) {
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

void Communicator::broadcast(ConstBuffer send, Buffer recv, int root, Stream stream) {
  CallBuilder builder(state(), CallKind::broadcast, stream);
  const bool is_root = builder.set_root(root);
  builder.set_buffers(is_root ? send : ConstBuffer{}, recv);
  builder.call.count = recv.count;
  if (is_root) builder.set_whole();
  builder.submit();
}

void Communicator::all_to_all(ConstBuffer send, Buffer recv, Stream stream) {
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

void Communicator::barrier(Stream stream) {
  CallBuilder(state(), CallKind::barrier, stream).submit();
}

void Communicator::send(ConstBuffer data, int peer, Stream stream) {
  CallBuilder builder(state(), CallKind::send, stream);
  builder.set_peer(peer);
  builder.send.name = "data";
  builder.set_buffers(data, {});
  builder.call.count = data.count;
  builder.submit();
}

void Communicator::recv(Buffer data, int peer, Stream stream) {
  CallBuilder builder(state(), CallKind::recv, stream);
  builder.set_peer(peer);
  builder.recv.name = "data";
  builder.set_buffers({}, data);
  builder.call.count = data.count;
  builder.submit();
}

}  // namespace allfold
