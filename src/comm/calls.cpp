// The communicator's calls: each checks its arguments and becomes a plain description.
#include "allfold/communicator.hpp"
#include "comm/arguments.hpp"
#include "comm/state.hpp"
#include "util/math.hpp"

namespace allfold {
namespace {

using comm::Argument;

/// A call while its arguments are being checked. A side that this rank ignores stays empty.
struct Draft {
  Draft(comm::CommunicatorState& state, CallKind kind, Stream stream)
      : state(state), rank(state.rank()), check(kind, state.size()) {
    call.kind = kind;
    call.stream = stream;
  }

  /// True on the root.
  bool set_root(const char* name, int root) {
    check.rank(name, root);
    call.root = root;
    detail = root;
    return root == rank;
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
      call.count += extent.count;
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

  void submit() {
    call.input = static_cast<const std::byte*>(send.buffer.data);
    call.output = static_cast<std::byte*>(const_cast<void*>(recv.buffer.data));
    call.signature = Signature::make(call.kind, call.type, call.op, detail, call.count);
    comm::or_resource_error([&] { state.submit(call, send, recv); });
  }

  comm::CommunicatorState& state;
  int rank;
  comm::ArgumentChecks check;
  Argument send{"send"};
  Argument recv{"recv"};
  std::uint64_t detail = 0;
  Call call;
};

}  // namespace

comm::CommunicatorState& Communicator::state() const {
  if (!state_) throw UsageError("this communicator holds no rank");
  return *state_;
}

void Communicator::all_reduce(ConstBuffer send, Buffer recv, const ReduceOp& op, Stream stream) {
  Draft draft(state(), CallKind::all_reduce, stream);
  draft.set_buffers(send, recv);
  draft.set_whole();
  draft.check.reduction(op, draft.call);
  draft.submit();
}

void Communicator::reduce(ConstBuffer send, Buffer recv, const ReduceOp& op, int root,
                          Stream stream) {
  Draft draft(state(), CallKind::reduce, stream);
  const bool is_root = draft.set_root("root", root);
  draft.set_buffers(send, is_root ? recv : Buffer{});
  draft.call.count = send.count;
  if (is_root) draft.set_whole();
  draft.check.reduction(op, draft.call);
  draft.submit();
}

void Communicator::reduce_scatter(ConstBuffer send, Buffer recv, const ReduceOp& op,
                                  Stream stream) {
  Draft draft(state(), CallKind::reduce_scatter, stream);
  draft.set_buffers(send, recv);
  draft.set_even(draft.send, draft.recv);
  draft.check.reduction(op, draft.call);
  draft.submit();
}

void Communicator::reduce_scatter(ConstBuffer send, Pieces pieces, Buffer recv, const ReduceOp& op,
                                  Stream stream) {
  Draft draft(state(), CallKind::reduce_scatter_uneven, stream);
  draft.set_buffers(send, recv);
  std::vector<Extent> extents = draft.set_uneven(draft.send, pieces, draft.recv);
  if (draft.call.in_place) draft.check.disjoint("pieces", extents);
  draft.set_pieces(std::move(extents), {});
  draft.check.reduction(op, draft.call);
  draft.submit();
}

void Communicator::all_gather(ConstBuffer send, Buffer recv, Stream stream) {
  Draft draft(state(), CallKind::all_gather, stream);
  draft.set_buffers(send, recv);
  draft.set_even(draft.recv, draft.send);
  draft.submit();
}

void Communicator::all_gather(ConstBuffer send, Buffer recv, Pieces pieces, Stream stream) {
  Draft draft(state(), CallKind::all_gather_uneven, stream);
  draft.set_buffers(send, recv);
  std::vector<Extent> extents = draft.set_uneven(draft.recv, pieces, draft.send);
  draft.check.disjoint("pieces", extents);
  draft.set_pieces({}, std::move(extents));
  draft.submit();
}

void Communicator::gather(ConstBuffer send, Buffer recv, int root, Stream stream) {
  Draft draft(state(), CallKind::gather, stream);
  const bool is_root = draft.set_root("root", root);
  draft.set_buffers(send, is_root ? recv : Buffer{});
  draft.call.count = send.count;
  if (is_root) draft.set_even(draft.recv, draft.send);
  draft.submit();
}

void Communicator::scatter(ConstBuffer send, Buffer recv, int root, Stream stream) {
  Draft draft(state(), CallKind::scatter, stream);
  const bool is_root = draft.set_root("root", root);
  draft.set_buffers(is_root ? send : ConstBuffer{}, recv);
  draft.call.count = recv.count;
  if (is_root) draft.set_even(draft.send, draft.recv);
  draft.submit();
}

void Communicator::broadcast(ConstBuffer send, Buffer recv, int root, Stream stream) {
  Draft draft(state(), CallKind::broadcast, stream);
  const bool is_root = draft.set_root("root", root);
  draft.set_buffers(is_root ? send : ConstBuffer{}, recv);
  draft.call.count = recv.count;
  if (is_root) draft.set_whole();
  draft.submit();
}

void Communicator::all_to_all(ConstBuffer send, Buffer recv, Stream stream) {
  Draft draft(state(), CallKind::all_to_all, stream);
  draft.set_buffers(send, recv);
  draft.set_whole();
  draft.call.count = draft.check.share(draft.send);
  draft.submit();
}

void Communicator::all_to_all(ConstBuffer send, Pieces send_pieces, Buffer recv, Pieces recv_pieces,
                              Stream stream) {
  Draft draft(state(), CallKind::all_to_all_uneven, stream);
  const comm::ArgumentChecks& check = draft.check;
  draft.set_buffers(send, recv);
  std::vector<Extent> input = check.extents("send_pieces", send_pieces, draft.send);
  std::vector<Extent> output = check.extents("recv_pieces", recv_pieces, draft.recv);
  check.disjoint("recv_pieces", output);
  if (input[draft.rank].count != output[draft.rank].count) {
    check.refuse("send_pieces has ", input[draft.rank].count,
                 " elements for this rank itself, but recv_pieces has ", output[draft.rank].count);
  }
  draft.call.in_place = check.in_place(draft.send, draft.recv, 0);
  if (draft.call.in_place && input != output) {
    check.refuse("recv at ", recv.data, " overlaps send, so recv_pieces must equal send_pieces");
  }
  draft.set_pieces(std::move(input), std::move(output));
  draft.submit();
}

void Communicator::barrier(Stream stream) { Draft(state(), CallKind::barrier, stream).submit(); }

void Communicator::send(ConstBuffer data, int peer, Stream stream) {
  Draft draft(state(), CallKind::send, stream);
  draft.set_root("peer", peer);
  draft.send.name = "data";
  draft.set_buffers(data, {});
  draft.call.count = data.count;
  draft.submit();
}

void Communicator::recv(Buffer data, int peer, Stream stream) {
  Draft draft(state(), CallKind::recv, stream);
  draft.set_root("peer", peer);
  draft.recv.name = "data";
  draft.set_buffers({}, data);
  draft.call.count = data.count;
  draft.submit();
}

}  // namespace allfold
