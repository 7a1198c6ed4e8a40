#include <random>

#include "bench/timed_library.hpp"

namespace allfold::bench {
namespace {

/// The other half is python/allfold/bench/gloo_worker.py.
class Gloo final : public TimedLibrary {
 public:
  Gloo(const RankContext& context, GlooCallback callback)
      : TimedLibrary(context), callback_(callback) {
    if (callback == nullptr) throw Refusal("Gloo is part of PyTorch: use `allfold bench` for it");
    const auto job = context.control.broadcast([] {
      std::random_device random;
      return std::uniform_int_distribution<std::uint64_t>{}(random);
    });
    JsonObject details;
    details.add("job", job).add("rank", rank_).add("ranks", context.control.size());
    if (const Device device = context.runtime.device(); device.is_cuda()) {
      const auto stream = reinterpret_cast<std::uintptr_t>(context.runtime.stream().handle);
      details.add("gpu", device.index()).add("stream", stream);
    }
    ask("join", details);
  }

  [[nodiscard]] const char* label() const override { return "gloo"; }
  void call(const std::byte* send, std::byte* recv) override { invoke(nullptr, send, recv); }
  void settle() override { ask("settle", {}); }

 private:
  bool prepare() override { return ask("select", describe(work_)); }

  bool ask(std::string_view request, JsonObject details) {
    return invoke(details.add("request", request).text().c_str(), nullptr, nullptr);
  }

  bool invoke(const char* request, const void* send, void* recv) {
    const int answer = callback_(request, send, recv);
    if (answer < 0) throw std::runtime_error("Gloo failed");
    return answer > 0;
  }

  GlooCallback callback_;
};

}  // namespace

std::unique_ptr<TimedLibrary> make_gloo(const RankContext& context, GlooCallback callback) {
  return std::make_unique<Gloo>(context, callback);
}

}  // namespace allfold::bench
