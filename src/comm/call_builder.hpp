// From a call's arguments to a plain description of it.
#pragma once

#include <algorithm>
#include <memory>
#include <vector>

#include "comm/arguments.hpp"
#include "comm/submit.hpp"
#include "util/math.hpp"

namespace allfold::comm {

/// A call while its arguments are being checked. A side that this rank ignores stays empty.
struct CallBuilder {
  CallBuilder(CommunicatorState& state, CallKind kind, Stream stream)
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
    call.uneven = or_resource_error([&] {
      return std::make_shared<UnevenPieces>(UnevenPieces{std::move(input), std::move(output)});
    });
  }

  [[nodiscard, gnu::always_inline]] Signature signature() const {
    return Signature::make(call.kind, call.type, call.op, detail,
                           call.uneven ? uneven_total : call.count);
  }

  [[gnu::always_inline]] void submit() { submit(signature()); }

  [[gnu::always_inline]] void submit(Signature signature) {
    call.input = static_cast<const std::byte*>(send.buffer.data);
    call.output = static_cast<std::byte*>(const_cast<void*>(recv.buffer.data));
    call.signature = signature;
    try {
      state.submit(call, send, recv);
    } catch (const std::bad_alloc&) {
      throw_out_of_memory();
    }
  }

  CommunicatorState& state;
  int rank;
  ArgumentChecks check;
  Argument send{"send"};
  Argument recv{"recv"};
  std::uint64_t detail = 0;
  std::size_t uneven_total = 0;
  Call call;
};

}  // namespace allfold::comm
