#include "gpu/memory/promise.hpp"

#include <map>
#include <mutex>
#include <utility>

#include "gpu/memory/lender.hpp"
#include "util/process.hpp"

namespace allfold::gpu {
namespace {

struct Promises {
  std::mutex mutex;
  /// By identity.
  std::multimap<std::uint64_t, std::weak_ptr<const Promise>> all;
};

void forget_expired_promises(std::uint64_t identity) {
  // A forked child has a table of its own.
  auto& promises = per_process<Promises>();
  const std::lock_guard lock(promises.mutex);
  for (auto [entry, end] = promises.all.equal_range(identity); entry != end;)
    entry = entry->second.expired() ? promises.all.erase(entry) : std::next(entry);
}

}  // namespace

std::shared_ptr<const Promise> make_promise(std::uint64_t identity, Promise promise) {
  std::shared_ptr<const Promise> made(new Promise(std::move(promise)),
                                      [identity](const Promise* ended) {
                                        forget_expired_promises(identity);
                                        Lender::wake_all();
                                        delete ended;
                                      });
  auto& promises = per_process<Promises>();
  const std::lock_guard lock(promises.mutex);
  promises.all.emplace(identity, made);
  return made;
}

std::shared_ptr<const Promise> promise_of(std::uint64_t identity) {
  auto& promises = per_process<Promises>();
  const std::lock_guard lock(promises.mutex);
  for (auto [entry, end] = promises.all.equal_range(identity); entry != end; ++entry) {
    if (auto promise = entry->second.lock()) return promise;
  }
  return nullptr;
}

bool any_allocation_is_promised() {
  auto& promises = per_process<Promises>();
  const std::lock_guard lock(promises.mutex);
  return !promises.all.empty();
}

}  // namespace allfold::gpu
