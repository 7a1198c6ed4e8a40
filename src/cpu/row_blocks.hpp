// An all-reduce with RMSNorm in two steps: a block of rows is summed as by any all-reduce, and
// every rank then normalizes all of that block while it is in the caches.
#pragma once

#include <algorithm>
#include <span>

#include "core/call.hpp"
#include "numeric/cpu_rms_norm.hpp"

namespace allfold::cpu {

class RowBlocks {
 public:
  /// The sums of a float8 output go to `scratch`, which holds at least the longest row. Its size is
  /// that of a block, and must be the same on all ranks.
  RowBlocks(const Call& call, std::span<std::byte> scratch, InstructionSet set)
      : call_(call),
        norm_(*call.norm),
        scratch_(scratch.data()),
        block_rows_(scratch.size() / norm_.row_bytes()),
        set_(set),
        sum_{.kind = CallKind::all_reduce,
             .type = call.type,
             .parts = call.parts,
             .in_place = call.in_place,
             .signature = call.signature,
             .number = call.number} {
    describe_sum();
  }

  /// The all-reduce of the current block. There is one even if the call has no rows, so that the
  /// ranks compare their signatures.
  [[nodiscard]] const Call& sum() const { return sum_; }

  /// Once `sum` has finished. False if that block was the last.
  bool normalize() {
    numeric::normalize_rows(norm_, first_, rows(), sum_.output, output(), set_);
    first_ += rows();
    describe_sum();
    return first_ < norm_.rows;
  }

 private:
  [[nodiscard]] std::size_t rows() const { return std::min(block_rows_, norm_.rows - first_); }
  [[nodiscard]] std::byte* output() const {
    return call_.output + first_ * norm_.output_row_bytes();
  }

  void describe_sum() {
    sum_.input = call_.input_from(first_ * norm_.row_length);
    sum_.output = norm_.is_quantized() ? scratch_ : output();
    sum_.count = rows() * norm_.row_length;
  }

  const Call& call_;
  const FusedNorm& norm_;
  std::byte* scratch_;
  std::size_t block_rows_;
  InstructionSet set_;
  Call sum_;
  std::size_t first_ = 0;
};

}  // namespace allfold::cpu
