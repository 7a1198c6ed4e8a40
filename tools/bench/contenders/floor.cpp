#include "bench/contender.hpp"

namespace allfold::bench {
namespace {

class Floor final : public Contender {
 public:
  using Contender::Contender;

  [[nodiscard]] const char* label() const override { return "floor"; }

  void call(const std::byte* send, std::byte* recv) override {
    context_.engine.copy(recv, send, bytes_);
  }

 private:
  bool prepare() override {
    // Each input is read once and each output written once, in equal shares for all ranks.
    const Layout layout{work_, rank_};
    const std::size_t pieces = context_.team.sum(layout.input.size() + layout.output.size());
    bytes_ = pieces * work_.piece_bytes() / (2 * work_.ranks);
    return bytes_ > 0;
  }

  std::size_t bytes_ = 0;
};

}  // namespace

std::unique_ptr<Contender> make_floor(const Context& context) {
  return std::make_unique<Floor>(context);
}

}  // namespace allfold::bench
