#include "keyed/team.hpp"

#include <algorithm>
#include <iterator>
#include <limits>
#include <new>

#include "allfold/group.hpp"
#include "keyed/wire.hpp"

namespace allfold::keyed {
namespace {

/// An abort needs memory for its message.
void abort_if_possible(Communicator& comm) noexcept {
  try {
    comm.abort();
  } catch (const std::exception&) {
    // The peers see this rank leave instead.
  }
}

/// Leaves them apart if there is no memory to join them.
void join_batches(std::vector<Batch>& batches) noexcept {
  std::size_t uses = 0;
  for (const Batch& batch : batches) uses += batch.size();
  try {
    batches.front().reserve(uses);
  } catch (const std::bad_alloc&) {
    return;
  }
  for (Batch& later : std::span{batches}.subspan(1))
    std::ranges::move(later, std::back_inserter(batches.front()));
  batches.erase(batches.begin() + 1, batches.end());
}

}  // namespace

Team::Team(Office& office, Seats seats)
    : office_(office),
      seats_(std::move(seats)),
      spans_nodes_(false),
      assembling_(false),
      thread_(hire(&office, "allfold-team", [this] { serve(); })) {}

Team::Team(Office& office, Seats seats, const UniqueId& communicator_key, Seconds patience)
    : office_(office),
      seats_(std::move(seats)),
      spans_nodes_(true),
      assembling_(true),
      thread_(hire(&office, "allfold-team", [=, this] {
        try {
          assemble(communicator_key, patience);
        } catch (...) {
          give_up();
        }
        serve();
      })) {}

Team::~Team() {
  retire();
  thread_.join();
}

void Team::run(Batch batch) {
  unfinished_ += batch.size();
  if (spans_nodes_) ++unbegun_;
  batches_.put(std::move(batch));
}

void Team::abort(const Fault& fault) noexcept {
  const std::lock_guard lock(mutex_);
  if (!failure_) failure_ = copy_of(fault);
  retire();
  if (assembly_) abort_if_possible(assembly_->nodes);
  // Other nodes may still be finishing a call in which this one has done its part.
  if (unfinished_ == 0 && !assembling_) return;
  for (Communicator& comm : comms_) abort_if_possible(comm);
}

std::optional<Assembly> Team::take_assembly() {
  const std::lock_guard lock(mutex_);
  return std::exchange(assembly_, std::nullopt);
}

std::optional<Fault> Team::failure() const {
  const std::lock_guard lock(mutex_);
  return failure_ ? std::optional{copy_of(*failure_)} : std::nullopt;
}

void Team::set_up(const std::function<void()>& add_comms) {
  // Set-up waits only when the group ends. By then `abort` can reach the communicators.
  group([&] {
    const std::lock_guard lock(mutex_);
    if (failure_) throw AbortedError(failure_->text);
    add_comms();
  });
}

Options Team::options_for(std::size_t seat) const {
  Options options = office_.options;
  options.device = seats_.devices[seat];
  return options;
}

void Team::assemble(const UniqueId& communicator_key, Seconds patience) {
  const std::size_t seats = seats_.ranks.size();
  // No node knows how many others there are, but all know how many ranks. So the ranks meet.
  set_up([&] {
    for (const int rank : seats_.ranks)
      comms_.emplace_back(seats_.size, rank, communicator_key, Options{Device::cpu(), patience});
  });
  const Greeting own{protocol_version, seats_.ranks.front()};
  std::vector greetings(seats, std::vector<Greeting>(seats_.size));
  group([&] {
    for (std::size_t i = 0; i < seats; ++i) {
      comms_[i].all_gather(std::as_bytes(std::span{&own, 1}),
                           std::as_writable_bytes(std::span{greetings[i]}));
    }
  });
  Assembly assembly{{}, read_greetings(greetings[0]), {}};
  if (std::ranges::find(assembly.ranks, seats_.ranks) == assembly.ranks.end())
    refuse_message("it claims this node's ranks");

  // Managers wait for each other's news for as long as they live.
  const Options forever{Device::cpu(), Seconds{std::numeric_limits<double>::infinity()}};
  set_up([&] {
    for (std::size_t i = 0; i < seats; ++i) comms_.push_back(comms_[i].split(0, 0, options_for(i)));
    comms_.push_back(comms_[0].split(0, 0, forever));
    for (std::size_t i = 1; i < seats; ++i)
      static_cast<void>(comms_[i].split(Communicator::no_color, 0));
  });
  // No rank may leave the meeting while another is still splitting it.
  group([&] {
    for (std::size_t i = 0; i < seats; ++i) comms_[i].barrier();
  });
  release(seats);

  runner_.emplace(seats_, std::span{comms_}.first(seats));
  for (const Device device : seats_.devices) {
    const std::size_t first = std::ranges::find(seats_.devices, device) - seats_.devices.begin();
    assembly.checkers.push_back(
        first < assembly.checkers.size()
            ? assembly.checkers[first]
            : std::make_shared<Communicator>(1, 0, UniqueId::generate_local(), Options{device}));
  }

  const std::lock_guard lock(mutex_);
  assembly.nodes = std::move(comms_.back());
  comms_.pop_back();
  assembly_ = std::move(assembly);
  assembling_ = false;
  office_.bell->ring();
}

void Team::serve() {
  for (std::vector<Batch> batches; !(batches = batches_.take()).empty();) {
    // With no other node to keep in step with, all that has piled up can go together.
    if (!spans_nodes_) join_batches(batches);
    for (Batch& batch : batches) execute(batch);
  }
  release();
  ended_ = true;
  office_.bell->ring();
}

void Team::execute(Batch& batch) noexcept {
  if (spans_nodes_ && --unbegun_ == 0) office_.bell->ring();
  std::optional<Fault> fault = failure();
  try {
    if (!fault && !runner_) {
      const UniqueId id = UniqueId::generate_local();
      set_up([&] {
        for (const int rank : seats_.ranks)
          comms_.emplace_back(seats_.size, rank, id, options_for(rank));
      });
      runner_.emplace(seats_, comms_);
    }
    if (!fault && !spans_nodes_) refuse_unfit(batch);
    if (!fault) runner_->run(batch, [this](std::span<UsePtr> uses) { finish(uses, nullptr); });
  } catch (...) {
    fault = give_up();
  }
  if (!fault) return;
  std::erase(batch, nullptr);
  finish(batch, &*fault);
}

void Team::refuse_unfit(Batch& batch) {
  for (UsePtr& use : batch) {
    look_ahead(batch, &use - batch.data());
    for (std::size_t i = 0; use && i < comms_.size(); ++i) {
      if (const auto fault = use->arrivals[i]->check_against(comms_[i])) finish({&use, 1}, &*fault);
    }
  }
  std::erase(batch, nullptr);
}

void Team::finish(std::span<UsePtr> uses, const Fault* fault) {
  unfinished_ -= uses.size();
  for (UsePtr& use : uses) {
    for (const ArrivalPtr& arrival : use->arrivals) arrival->finish(fault);
    use.reset();
  }
}

Fault Team::give_up() noexcept {
  Fault fault = current_fault();
  for (Communicator& comm : comms_) abort_if_possible(comm);
  if (runner_) runner_->abandon();
  release();
  const std::lock_guard lock(mutex_);
  if (failure_) return copy_of(*failure_);
  if (spans_nodes_) failure_ = copy_of(fault);
  office_.bell->ring();
  return fault;
}

void Team::release() noexcept {
  runner_.reset();
  std::vector<Communicator> ended;
  const std::lock_guard lock(mutex_);
  ended.swap(comms_);
}

void Team::release(std::size_t count) {
  runner_.reset();
  // They end once the lock is free, since that can take a while.
  std::vector<Communicator> ended;
  const std::lock_guard lock(mutex_);
  const auto last = comms_.begin() + static_cast<std::ptrdiff_t>(count);
  ended.assign(std::make_move_iterator(comms_.begin()), std::make_move_iterator(last));
  comms_.erase(comms_.begin(), last);
}

}  // namespace allfold::keyed
