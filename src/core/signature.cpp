#include "core/signature.hpp"

#include <array>

#include "core/host_calls.hpp"
#include "util/text.hpp"

namespace allfold {

std::string_view name(CallKind kind) {
  static constexpr std::array names{"nothing",        "all_reduce", "reduce",     "reduce_scatter",
                                    "reduce_scatter", "all_gather", "all_gather", "gather",
                                    "scatter",        "broadcast",  "all_to_all", "all_to_all",
                                    "barrier",        "split",      "send",       "recv"};
  return name_in(names, kind);
}

std::string describe(const Signature& signature) {
  const CallKind kind = signature.kind();
  std::string data = concat(signature.count, " × ", signature.type());
  std::string target;
  switch (kind) {
    case CallKind::all_reduce:
    case CallKind::reduce_scatter:
    case CallKind::all_gather:
    case CallKind::all_to_all: break;
    case CallKind::reduce_scatter_uneven:
    case CallKind::all_gather_uneven:
      data += concat(" in uneven pieces with checksum ", signature.detail() % 1'000'000);
      break;
    case CallKind::all_to_all_uneven: data = concat("uneven pieces of ", signature.type()); break;
    case CallKind::reduce:
    case CallKind::gather:
    case CallKind::scatter:
    case CallKind::broadcast: target = concat(", root ", signature.detail()); break;
    case CallKind::send: target = concat(", to rank ", signature.detail()); break;
    case CallKind::recv: target = concat(", from rank ", signature.detail()); break;
    case CallKind::split:
      if (signature == suspend_signature) return "suspend()";
      return signature == resume_signature ? "resume()" : "split()";
    default: return concat(kind, "()");
  }
  if (is_reduction(kind)) data += concat(", ", signature.op());
  return concat(kind, "(", data, target, ")");
}

}  // namespace allfold
