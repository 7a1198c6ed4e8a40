#include "bench/survey.hpp"

#include <algorithm>

namespace allfold::bench {

Survey::Survey(const Context& context, DataType type)
    : context_(context),
      patterns_(context.engine, plain_patterns(type, context.team.size()), type),
      earliest_(context.engine.allocate(period * size_of(type))) {}

JsonObject Survey::take(Contender& contender, Arena& arena, const Work& work) {
  Engine& engine = context_.engine;
  Team& team = context_.team;
  const Rotation buffers{context_, arena, work, patterns_, /*fixed=*/true};
  engine.finish();
  team.meet();
  buffers.run(contender, 0, 1);
  engine.finish();
  contender.settle();

  Tally inexact;
  Tally changed;
  for (Tiling output : buffers.outputs(1)) {
    inexact.check(engine, {output});
    if (const std::size_t seen = std::min(output.count, period); seen > known_) {
      const std::size_t offset = known_ * output.element_size;
      engine.copy(earliest_.get() + offset, output.data + offset,
                  (seen - known_) * output.element_size);
      known_ = seen;
    }
    output.pattern = earliest_.get();
    output.phase = 0;
    changed.check(engine, {output});
  }
  return JsonObject{}
      .add("elements", team.sum(inexact.checked))
      .add("inexact", team.sum(inexact.unequal))
      .add("size_dependent", team.sum(changed.unequal));
}

}  // namespace allfold::bench
