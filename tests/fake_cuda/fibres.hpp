// A GPU's threads are fibres, which give way to each other when they poll or reach a barrier.
#pragma once

#include <csetjmp>
#include <functional>
#include <memory>

namespace allfold::fake {

class Fibre {
 public:
  /// Takes one from a pool, to which the result returns it.
  static std::shared_ptr<Fibre> start(std::function<void()> body);
  /// For the fibre that is running: goes back to the caller of `resume`.
  static void yield();

  void resume();
  [[nodiscard]] bool has_ended() const { return !body_; }

 private:
  static void serve();

  std::function<void()> body_;
  std::unique_ptr<char[]> stack_;
  std::jmp_buf suspended_at_{};
};

}  // namespace allfold::fake
