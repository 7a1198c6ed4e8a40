// The checks that the calls share. Each refusal names the call, the argument and its value.
#pragma once

#include <cstdint>
#include <vector>

#include "allfold/communicator.hpp"
#include "comm/memory.hpp"
#include "core/call.hpp"
#include "util/text.hpp"

namespace allfold::comm {

/// A buffer, with the name of the parameter that passed it.
struct Argument {
  [[nodiscard]] std::uintptr_t begin() const {
    return reinterpret_cast<std::uintptr_t>(buffer.data);
  }
  [[nodiscard]] std::uintptr_t end() const { return begin() + buffer.bytes(); }
  [[nodiscard]] bool overlaps(const Argument& other) const {
    return buffer.count != 0 && other.buffer.count != 0 && begin() < other.end() &&
           other.begin() < end();
  }
  /// Whether it is an empty `{}`, which has no type of its own.
  [[nodiscard]] bool is_absent() const {
    return buffer.data == nullptr && buffer.type == ConstBuffer{}.type;
  }

  const char* name = "";
  ConstBuffer buffer{};
};

/// The cheap tests are inline, and the wording of a refusal is not.
class ArgumentChecks {
 public:
  ArgumentChecks(CallKind kind, int size) : kind_(kind), size_(size) {}
  /// For a `method` that does a part of such a call's work.
  ArgumentChecks(const char* method, CallKind kind, int size)
      : method_(method), kind_(kind), size_(size) {}

  template <class... Words>
  [[noreturn, gnu::cold, gnu::noinline]] void refuse(Words... words) const {
    throw InvalidArgumentError(concat(method_ != nullptr ? method_ : name(kind_), ": ", words...));
  }

  void rank(const char* name, int value) const {
    if (value < 0 || value >= size_)
      refuse(name, " is ", value, ", but the ranks are 0 to ", size_ - 1);
  }

  void buffer(const Argument& argument) const {
    const auto [data, count, type] = argument.buffer;
    if (type > DataType::float64)
      refuse(argument.name, " has the unknown type ", static_cast<int>(type));
    if (count == 0) return;
    if (data == nullptr) refuse(argument.name, " is null, but has ", count, " elements");
    if (count >= least_long_count) [[unlikely]] {
      length(argument);
    }
    // The other calls only copy bytes.
    if ((argument.begin() & (size_of(type) - 1)) != 0 && is_reduction(kind_)) {
      refuse(argument.name, " is at ", data, ", which is not aligned for ", type);
    }
  }

  /// Checks both buffers, and returns their type. An empty `{}` has the other's.
  [[nodiscard]] DataType pair(const Argument& send, const Argument& recv) const {
    buffer(send);
    buffer(recv);
    if (send.buffer.type == recv.buffer.type || recv.is_absent()) return send.buffer.type;
    if (send.is_absent()) return recv.buffer.type;
    refuse(recv.name, " has type ", recv.buffer.type, ", but ", send.name, " has type ",
           send.buffer.type);
  }

  void same_count(const Argument& send, const Argument& recv) const {
    if (send.buffer.count == recv.buffer.count) return;
    refuse(recv.name, " has ", recv.buffer.count, " elements, but ", send.name, " has ",
           send.buffer.count);
  }

  /// The elements in each rank's piece.
  [[nodiscard]] std::size_t share(const Argument& whole) const {
    const std::size_t count = whole.buffer.count;
    if (count % size_ == 0) return count / size_;
    refuse(whole.name, " has ", count, " elements, which do not divide among ", size_, " ranks");
  }

  void one_piece_each(const Argument& whole, const Argument& piece) const {
    std::size_t needed = 0;
    if (!__builtin_mul_overflow(piece.buffer.count, size_, &needed) && needed == whole.buffer.count)
      return;
    refuse(whole.name, " has ", whole.buffer.count, " elements, but needs ", needed, ": ", size_,
           " ranks × the ", piece.buffer.count, " of ", piece.name);
  }

  /// Whether `part` starts `offset` elements into `whole`. Any other overlap is refused. A `whole`
  /// with no address only gives a length.
  [[nodiscard]] bool in_place(const Argument& whole, const Argument& part,
                              std::size_t offset) const {
    if (!part.overlaps(whole) || whole.buffer.data == nullptr) return false;
    if (part.begin() == whole.begin() + offset * size_of(whole.buffer.type)) return true;
    refuse(part.name, " at ", part.buffer.data, " overlaps ", whole.name, " at ", whole.buffer.data,
           "; to work in place it must start at element ", offset, " of ", whole.name);
  }

  /// Sets the call's operator and scalar, for its type.
  void reduction(const ReduceOp& op, Call& call) const {
    if (!supports(call.type, op.op()))
      refuse("op is ", op.op(), ", which is not defined on ", call.type);
    call.op = op.op();
    if (call.op == Op::premul_sum) scalar(op.scalar(), call);
  }

  /// Each rank's number of parts.
  void parts(Parts parts) const;

  /// Where each rank's piece lies within `whole`.
  [[nodiscard]] std::vector<Extent> extents(const char* name, Pieces pieces,
                                            const Argument& whole) const;
  /// For pieces that are written.
  void disjoint(const char* name, const std::vector<Extent>& pieces) const;

 private:
  [[gnu::cold]] void length(Argument argument) const;
  void scalar(const ReduceOp::Scalar& scalar, Call& call) const;

  const char* method_ = nullptr;
  CallKind kind_;
  int size_;
};

}  // namespace allfold::comm
