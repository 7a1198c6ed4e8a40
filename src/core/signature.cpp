#include "core/signature.hpp"

#include <array>

#include "util/text.hpp"

namespace allfold {

std::string describe(const Signature& signature) {
  const CallKind kind = signature.kind();
  const Flow flow = row_of(kind).flow;
  if (flow == Flow::none) return concat(kind, "()");
  std::string text = has_pairwise_counts(kind) ? concat("uneven pieces of ", signature.type())
                                               : concat(signature.count, " × ", signature.type());
  if (is_uneven(kind) && !has_pairwise_counts(kind))
    text += concat(" in uneven pieces with checksum ", signature.detail() % 1'000'000);
  if (is_reduction(kind)) text += concat(", ", signature.op());
  if (is_to_root(kind) || is_from_root(kind)) text += concat(", root ", signature.detail());
  if (flow == Flow::to_peer) text += concat(", to rank ", signature.detail());
  if (flow == Flow::from_peer) text += concat(", from rank ", signature.detail());
  return concat(kind, "(", text, ")");
}

}  // namespace allfold
