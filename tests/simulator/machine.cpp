#include "simulator/machine.hpp"

#include <algorithm>
#include <cstring>
#include <span>
#include <utility>

namespace allfold::simulator {
namespace {

constexpr std::size_t stack_bytes = std::size_t{128} * 1024;
constexpr std::uint64_t turns_between_commits = 8;

/// `makecontext` cannot pass a pointer.
thread_local Machine* running = nullptr;

}  // namespace

void Machine::add_thread(int block, int slowness, std::function<void()> body) {
  runnable_.push_back(static_cast<int>(threads_.size()));
  Fibre& thread = threads_.emplace_back(Fibre{
      block, slowness, std::move(body), std::make_unique_for_overwrite<char[]>(stack_bytes), {}});
  getcontext(&thread.context);
  thread.context.uc_stack = {thread.stack.get(), 0, stack_bytes};
  thread.context.uc_link = &scheduler_;
  makecontext(&thread.context, enter, 0);
}

void Machine::enter() {
  running->threads_[running->current_].body();
  running->leave_runnable();
}

void Machine::run(const std::function<void()>& host) {
  running = this;
  while (!runnable_.empty()) {
    current_ = runnable_[random_() % runnable_.size()];
    if (random_() % threads_[current_].slowness != 0) continue;
    swapcontext(&scheduler_, &threads_[current_].context);
    if (++now_ % turns_between_commits != 0) continue;
    commit([&](const Store& store) { return store.due <= now_; });
    host();
  }
  commit([](const Store&) { return true; });
}

void Machine::yield() { swapcontext(&threads_[current_].context, &scheduler_); }

void Machine::leave_runnable() { std::erase(runnable_, current_); }

bool Machine::is_visible(const Store& store) const {
  return store.block == threads_[current_].block &&
         (store.thread == current_ || store.thread == Store::whole_block);
}

void Machine::load(void* value, const void* address, std::size_t bytes) {
  std::memcpy(value, address, bytes);
  const auto* first = static_cast<const std::byte*>(address);
  for (const Store& store : pending_) {
    const auto* begin = std::max<const std::byte*>(first, store.address);
    const auto* end = std::min<const std::byte*>(first + bytes, store.address + store.bytes);
    if (begin >= end || !is_visible(store)) continue;
    std::memcpy(static_cast<std::byte*>(value) + (begin - first),
                &store.value[begin - store.address], end - begin);
  }
}

void Machine::store(void* address, const void* value, std::size_t bytes) {
  const std::uint64_t longest_delay = random_() % 8 == 0 ? 400 : 20;
  Store store{threads_[current_].block,         current_, now_ + random_() % longest_delay,
              static_cast<std::byte*>(address), bytes,    {}};
  std::memcpy(store.value.data(), value, bytes);
  // Stores to one place keep their order.
  for (const Store& earlier : pending_) {
    const bool overlaps =
        earlier.address < store.address + bytes && store.address < earlier.address + earlier.bytes;
    if (overlaps && is_visible(earlier)) store.due = std::max(store.due, earlier.due);
  }
  pending_.push_back(store);
}

void Machine::store_whole(void* address, const void* value, std::size_t bytes) {
  for (std::size_t at = 0; at < bytes; at += 16)
    store(static_cast<std::byte*>(address) + at, static_cast<const std::byte*>(value) + at, 16);
  const std::span parts = std::span{pending_}.last(bytes / 16);
  const std::uint64_t due = std::ranges::max(parts, {}, &Store::due).due;
  for (Store& part : parts) part.due = due;
}

bool Machine::sync(Barrier& barrier, bool value) {
  for (Store& store : pending_) {
    if (store.thread == current_) store.thread = Store::whole_block;
  }
  barrier.all_true &= value;
  barrier.waiting.push_back(current_);
  leave_runnable();
  if (barrier.waiting.size() == barrier.threads) {
    barrier.result = std::exchange(barrier.all_true, true);
    runnable_.insert(runnable_.end(), barrier.waiting.begin(), barrier.waiting.end());
    barrier.waiting.clear();
  }
  yield();
  return barrier.result;
}

void Machine::fence() {
  commit([&](const Store& store) { return is_visible(store); });
}

void Machine::commit(const std::function<bool(const Store&)>& ready) {
  std::erase_if(pending_, [&](const Store& store) {
    if (!ready(store)) return false;
    std::memcpy(store.address, store.value.data(), store.bytes);
    return true;
  });
}

}  // namespace allfold::simulator
