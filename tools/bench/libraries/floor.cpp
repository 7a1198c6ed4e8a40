#include "bench/timed_library.hpp"

namespace allfold::bench {
namespace {

class CopyFloor final : public TimedLibrary {
 public:
  using TimedLibrary::TimedLibrary;

  [[nodiscard]] const char* label() const override { return "floor"; }

  void call(const std::byte* send, std::byte* recv) override {
    context_.runtime.copy(recv, send, bytes_);
  }

 private:
  bool prepare() override {
    // Each input is read once and each output written once, in equal shares for all ranks.
    const WorkBuffers layout{work_, rank_};
    const std::size_t pieces = context_.control.sum(layout.input.size() + layout.output.size());
    bytes_ = pieces * work_.piece_bytes() / (2 * work_.ranks);
    return bytes_ > 0;
  }

  std::size_t bytes_ = 0;
};

}  // namespace

std::unique_ptr<TimedLibrary> make_floor(const RankContext& context) {
  return std::make_unique<CopyFloor>(context);
}

}  // namespace allfold::bench
