#include "plan/host_operands.hpp"

namespace allfold::plan {

void HostOperands::offer(InputPosition at, Length length) {
  if (parts_ == nullptr) return builder_.offer(at.offset, at.staged_at, length);
  for (const Subtree& subtree : parts_->dealing.of_rank(builder_.rank)) {
    Operands operands;
    add(operands, subtree, at);
    fold(operands, staged(builder_.staging(), subtree, at), length);
  }
}

BufferRef HostOperands::input(int operand, InputPosition at) const {
  if (parts_ == nullptr)
    return builder_.offered(builder_.hosts.index_of(operand), at.offset, at.staged_at);
  Operands operands;
  add(operands, parts_->dealing.below(operand, 1).front(), at);
  return operands.front().buffer;
}

void HostOperands::fold(const TreeNode& node, InputPosition at, BufferRef to, Length length) {
  if (parts_ != nullptr) {
    Operands operands;
    for (const Subtree& subtree : parts_->dealing.below(node.first, node.operands))
      add(operands, subtree, at);
    fold(operands, to, length);
    return builder_.await_copy();
  }
  std::vector<BufferRef> inputs;
  for (int rank = node.first; node.holds(rank); ++rank) inputs.push_back(input(rank, at));
  to.is_partial() ? builder_.fold(inputs, to, length) : builder_.copy(inputs[0], to, length);
}

BufferRef HostOperands::staged(BufferRef slot, const Subtree& subtree, InputPosition at) const {
  slot.offset = subtree.offset * staged_;
  slot.content = content_of(subtree.parts);
  return builder_.after(slot, at.staged_at);
}

void HostOperands::add(Operands& operands, const Subtree& subtree, InputPosition at) const {
  if (subtree.rank != builder_.rank) {
    const BufferRef slot = builder_.staged(builder_.hosts.index_of(subtree.rank));
    return operands.push_back({staged(slot, subtree, at), subtree.merges});
  }
  const std::size_t first = parts_->buffer_of(subtree);
  add_operands(operands, parts_->buffers_of(subtree), subtree.merges, [&](int index) {
    return builder_.after(
        {.offset = (first + index) * parts_->stride,
         .buffer = BufferKind::input,
         .content = parts_->is_folded ? content_of(subtree.parts) : Content::inputs},
        at.offset);
  });
}

void HostOperands::fold(const Operands& operands, BufferRef to, Length length) {
  if (operands.size() == 1) return builder_.convert(operands[0].buffer, to, length);
  fold_in_steps<BufferRef>(operands, [&](std::span<const BufferRef> sources, int place) {
    while (std::ssize(stack_) <= place)
      stack_.push_back(builder_.allocate(BufferKind::scratch, folded_, Content::partials));
    const BufferRef result = place < 0 ? to : stack_[place];
    builder_.fold(sources, result, length);
    return result;
  });
}

}  // namespace allfold::plan
