// How a contender rounds a floating-point sum of ordinary data, over a series of sizes.
#pragma once

#include "bench/contender.hpp"
#include "bench/rotation.hpp"

namespace allfold::bench {

class Survey {
 public:
  static bool applies_to(const Work& work) { return work.rounds() && work.op == Op::sum; }

  Survey(const Context& context, DataType type);

  /// Makes one untimed call. Counts the elements that differ from the exact sum rounded once, and
  /// those that differ from what the same inputs gave when the series first held them.
  JsonObject take(Contender& contender, Arena& arena, const Work& work);

 private:
  Context context_;
  PatternTable patterns_;
  /// The earliest result for each element of the pattern; `known_` of them have one.
  Memory earliest_;
  std::size_t known_ = 0;
};

}  // namespace allfold::bench
