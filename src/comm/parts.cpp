// The communicator's reductions over parts.
#include "comm/parts.hpp"

#include <algorithm>

#include "comm/fused_norm.hpp"

namespace allfold {
namespace comm {
namespace {

bool is_one_each(Parts parts) {
  return std::ranges::all_of(parts.counts, [](int count) { return count == 1; });
}

/// The length of a part, for a rank that has none.
std::size_t length_for(const PartsTarget& target, int ranks) {
  if (target.kind != CallKind::reduce_scatter_uneven)
    return target.recv.count * (scatters(target.kind) ? ranks : 1);
  // The pieces are checked later. Where they have offsets, those are of no use here.
  if (!target.pieces.offsets.empty()) return longest_buffer;
  std::size_t length = 0;
  for (const std::size_t count : target.pieces.counts) length += std::min(count, longest_buffer);
  return length;
}

DataType output_type_of(const CallBuilder& builder, DataType type) {
  const Argument& recv = builder.recv;
  if (recv.is_absent() || recv.buffer.type == type) return type;
  if (!accumulates_in_float32(type) || !accumulates_in_float32(recv.buffer.type)) {
    builder.check.refuse("recv has type ", recv.buffer.type, ", but the parts have type ", type,
                         "; only floats of up to 32 bits may differ");
  }
  return recv.buffer.type;
}

/// `part` gives the length and the type. Only the builder's `send` is memory of the caller's.
void describe_call(CallBuilder& builder, const Argument& part, const ReduceOp& op,
                   const PartsTarget& target) {
  Call& call = builder.call;
  const bool has_output = target.kind != CallKind::reduce || builder.set_root(target.root);
  if (has_output) builder.recv.buffer = target.recv;
  const Argument& send = builder.send;
  const Argument& recv = builder.recv;
  builder.check.buffer(send);
  builder.check.buffer(recv);
  call.type = part.buffer.type;
  call.count = part.buffer.count;
  builder.check.reduction(op, call);

  if (recv.overlaps(send) && (recv.buffer.type != call.type || !recv.overlaps(part))) {
    builder.check.refuse("recv at ", recv.buffer.data, " overlaps send at ", send.buffer.data,
                         "; to work in place it must lie in the first part, and have its type");
  }
  if (target.kind == CallKind::reduce_scatter_uneven) {
    call.count = 0;
    std::vector<Extent> extents = builder.set_uneven(part, target.pieces, recv);
    if (call.in_place) builder.check.disjoint("pieces", extents);
    builder.set_pieces(std::move(extents), {});
  } else if (target.kind == CallKind::reduce_scatter) {
    builder.set_even(part, recv);
  } else if (has_output) {
    builder.check.same_count(part, recv);
    call.in_place = builder.check.in_place(part, recv, 0);
  }
}

void submit(CallBuilder& builder) {
  const Signature plain = builder.signature();
  const auto& parts = builder.call.parts;
  builder.submit(parts ? signature_with_parts(plain, *parts) : plain);
}

void submit_parts(CommunicatorState& state, ConstBuffer send, Parts parts, const ReduceOp& op,
                  const PartsTarget& target) {
  CallBuilder builder(state, target.kind, target.stream);
  builder.send.buffer = send;
  if (builder.send.is_absent() && target.recv.type <= DataType::float64)
    builder.send.buffer.type = target.recv.type;
  const Argument part = one_part(builder, parts, length_for(target, state.size()));
  describe_call(builder, part, op, target);
  set_parts(builder.call, parts, output_type_of(builder, part.buffer.type), part.buffer.bytes());
  submit(builder);
}

}  // namespace

Argument one_part(const CallBuilder& builder, Parts parts, std::size_t otherwise) {
  builder.check.parts(parts);
  const auto [data, count, type] = builder.send.buffer;
  const auto own = static_cast<std::size_t>(parts.counts[builder.rank]);
  if (own == 0 ? count != 0 : count % own != 0) {
    builder.check.refuse("send has ", count, " elements, which are not the ", own,
                         " equal parts of rank ", builder.rank);
  }
  if (own != 0) return {"a part of send", {data, count / own, type}};
  if (otherwise > longest_buffer)
    builder.check.refuse("a part would have ", otherwise, " elements, more than memory holds");
  return {"a part of send", {nullptr, otherwise, type}};
}

void set_parts(Call& call, Parts parts, DataType output_type, std::size_t stride, bool is_folded) {
  // The other ranks of a `reduce` cannot know that its root keeps the type.
  const bool may_convert =
      is_to_root(call.kind) ? accumulates_in_float32(call.type) : output_type != call.type;
  if (!may_convert && is_one_each(parts)) return;
  call.parts = or_resource_error([&] {
    return std::make_shared<const CallParts>(
        CallParts{{parts.counts, call.type, call.op}, output_type, stride, is_folded});
  });
}

void submit_accumulated(CommunicatorState& state, const AccumulatedInput& input, Parts parts,
                        const ReduceOp& op, const PartsTarget& target) {
  CallBuilder builder(state, target.kind, target.stream);
  builder.send.buffer = {input.memory.get(), 0, input.type};
  builder.call.input_owner = input.memory;
  describe_call(builder, {"a part", {nullptr, input.count, input.type}}, op, target);
  set_parts(builder.call, parts, output_type_of(builder, input.type), input.stride,
            input.is_folded);
  submit(builder);
}

}  // namespace comm

void Communicator::all_reduce(ConstBuffer send, Parts parts, Buffer recv, const ReduceOp& op,
                              Stream stream) {
  // The general way finds that too, but the shortest calls would notice its checks.
  if (send.type == recv.type && std::ssize(parts.counts) == size() && comm::is_one_each(parts))
    return all_reduce(send, recv, op, stream);
  comm::submit_parts(state(), send, parts, op, {CallKind::all_reduce, recv, stream});
}

void Communicator::all_reduce_rms_norm(ConstBuffer send, Parts parts, Buffer recv,
                                       const RmsNorm& norm, Stream stream) {
  comm::CallBuilder builder(state(), CallKind::all_reduce_rms_norm, stream);
  builder.send.buffer = send;
  builder.recv.buffer = recv;
  comm::submit_fused_norm(builder, norm, &parts);
}

void Communicator::reduce(ConstBuffer send, Parts parts, Buffer recv, const ReduceOp& op, int root,
                          Stream stream) {
  comm::submit_parts(state(), send, parts, op, {CallKind::reduce, recv, stream, root});
}

void Communicator::reduce_scatter(ConstBuffer send, Parts parts, Buffer recv, const ReduceOp& op,
                                  Stream stream) {
  comm::submit_parts(state(), send, parts, op, {CallKind::reduce_scatter, recv, stream});
}

void Communicator::reduce_scatter(ConstBuffer send, Parts parts, Pieces pieces, Buffer recv,
                                  const ReduceOp& op, Stream stream) {
  comm::submit_parts(state(), send, parts, op,
                     {CallKind::reduce_scatter_uneven, recv, stream, 0, pieces});
}

}  // namespace allfold
