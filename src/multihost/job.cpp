#include "multihost/job.hpp"

#include <algorithm>
#include <bit>

#include "health/diagnosis.hpp"
#include "numeric/scalar.hpp"
#include "util/text.hpp"

namespace allfold::multihost {
namespace {

constexpr std::size_t most_schedules_kept = 256;
constexpr std::size_t least_scratch = 4096;

void reserve(Workshop& workshop, Workshop::Scratch& scratch, std::size_t bytes) {
  if (scratch.bytes >= bytes) return;
  auto& spare = workshop.spare_scratch;
  if (scratch.memory) spare.push_back(std::exchange(scratch, {}));
  // Nothing is freed, since freeing pinned memory waits for the whole GPU. Powers of two bound
  // that.
  const std::size_t size = std::bit_ceil(std::max(bytes, least_scratch));
  const auto found = std::ranges::find(spare, size, &Workshop::Scratch::bytes);
  if (found == spare.end()) {
    scratch = {workshop.stager->allocate(size), size};
    return;
  }
  scratch = std::move(*found);
  spare.erase(found);
}

}  // namespace

Job::Job(Workshop& workshop, Call made, std::uint64_t collective,
         std::shared_ptr<Completion> completion)
    : call(std::move(made)),
      collective(collective),
      plan(plan::plan_across_hosts(call, workshop.topology)),
      completion(std::move(completion)),
      workshop_(workshop),
      reduction_{workshop.instruction_set, call.type, call.op, workshop.monitor.size(),
                 call.scalar} {
  for (int index = 0; index < transport::window; ++index) strands_[index].chunk = index;
}

Job::~Job() {
  try {
    for (Workshop::Scratch* scratch : {&scalar_, &strands_[0].scratch, &strands_[1].scratch}) {
      if (scratch->memory) workshop_.spare_scratch.push_back(std::move(*scratch));
    }
  } catch (const std::bad_alloc&) {
    // Then it is freed.
  }
}

bool Job::finished() const {
  return std::ranges::all_of(strands_,
                             [&](const Strand& strand) { return strand.chunk >= plan.chunks; });
}

bool Job::awaits(int rank) const {
  return std::ranges::any_of(strands_, [&](const Strand& strand) {
    return strand.parcels &&
           std::ranges::any_of(*strand.parcels, [&](const transport::Parcel& parcel) {
             return !parcel.done && parcel.peer == rank;
           });
  });
}

std::map<int, bool> Job::awaited() const {
  std::map<int, bool> ranks;
  for (const Strand& strand : strands_) {
    if (!strand.parcels) continue;
    for (const transport::Parcel& parcel : *strand.parcels) {
      if (!parcel.done) ranks[parcel.peer] |= parcel.sends;
    }
  }
  return ranks;
}

void Job::begin() {
  begun_ = true;
  if (call.scalar_address != nullptr) {
    reserve(workshop_, scalar_, size_of(call.type));
    workshop_.stager->copy(scalar_.memory.get(), call.scalar_address, size_of(call.type),
                           call.stream);
  }
  // Other calls wait for the stream when they copy.
  if (call.scalar_address != nullptr || call.kind == CallKind::barrier)
    ready_ = workshop_.stager->fence(call.stream);
}

bool Job::advance() {
  if (!begun_) begin();
  if (ready_ && !ready_()) return false;
  ready_ = nullptr;
  if (scalar_.memory) reduction_.scalar = numeric::load_scalar(call.type, scalar_.memory.get());
  bool moved = false;
  for (Strand& strand : strands_) moved |= advance(strand);
  if (moved) since = {};
  return moved;
}

bool Job::advance(Strand& strand) {
  if (strand.chunk >= plan.chunks) return false;
  if (!strand.schedule) begin_chunk(strand);
  bool moved = false;
  while (!strand.fence || strand.fence()) {
    strand.fence = nullptr;
    if (strand.step == strand.schedule->steps.size()) {
      strand.schedule = nullptr;
      strand.chunk += transport::window;
      return true;
    }
    if (!strand.parcels) begin_step(strand);
    moved |= move_parcels(strand);
    if (!std::ranges::all_of(*strand.parcels, &transport::Parcel::done)) break;
    end_step(strand);
    moved = true;
  }
  return moved;
}

void Job::begin_chunk(Strand& strand) {
  const auto draft = [&] {
    return std::make_shared<const plan::Schedule>(plan::schedule_chunk(
        call, workshop_.topology, plan, workshop_.monitor.rank(), strand.chunk));
  };
  if (call.uneven) {
    strand.schedule = draft();
  } else {
    if (workshop_.schedules.size() == most_schedules_kept) workshop_.schedules.clear();
    const std::uint64_t traits = (call.in_place ? 4U : 0U) | (strand.chunk == 0 ? 2U : 0U) |
                                 (strand.chunk + 1 == plan.chunks ? 1U : 0U);
    auto& kept = workshop_.schedules[{call.signature.word, call.signature.count, traits}];
    if (!kept) kept = draft();
    strand.schedule = kept;
  }
  strand.step = 0;
  reserve(workshop_, strand.scratch, strand.schedule->scratch_bytes);
}

std::byte* Job::address(const Strand& strand, const plan::Place& place) const {
  if (place.space == plan::Space::scratch) return strand.scratch.memory.get() + place.offset;
  std::byte* buffer =
      place.space == plan::Space::input ? const_cast<std::byte*>(call.input) : call.output;
  return buffer == nullptr ? nullptr
                           : buffer + place.offset + strand.chunk * plan.step * place.width;
}

void Job::begin_step(Strand& strand) const {
  const bool is_message = is_point_to_point(call.kind);
  const int lane =
      static_cast<int>(strand.chunk % transport::window) + (is_message ? transport::window : 0);
  const Signature sent = call.kind == CallKind::recv
                             ? Signature::make(CallKind::send, call.type, call.op,
                                               workshop_.monitor.rank(), call.count)
                             : call.signature;
  const std::vector<plan::Transfer>& transfers = strand.schedule->steps[strand.step].transfers;
  std::vector<transport::Parcel>& parcels = strand.parcels.emplace();
  parcels.reserve(transfers.size());
  for (const plan::Transfer& transfer : transfers) {
    parcels.push_back({transfer.peer,
                       lane,
                       transfer.sends,
                       address(strand, transfer.place),
                       {collective, sent, transfer.claim, transfer.bytes()}});
  }
}

bool Job::move_parcels(Strand& strand) const {
  bool moved = false;
  for (transport::Parcel& parcel : *strand.parcels) {
    if (parcel.done) continue;
    moved |= workshop_.wires_to(parcel.peer).advance(parcel);
    if (parcel.unexpected) refuse(parcel);
  }
  return moved;
}

void Job::end_step(Strand& strand) {
  const plan::Step& step = strand.schedule->steps[strand.step++];
  strand.parcels.reset();
  std::vector<numeric::Operand>& operands = workshop_.operands;
  for (const plan::Fold& fold : step.folds) {
    operands.clear();
    for (const plan::Place& place : fold.operands)
      operands.push_back({address(strand, place), place.partial});
    reduction_.fold(operands, address(strand, fold.to), !fold.to.partial, fold.count);
  }
  for (const auto& [from, to, count] : step.copies) {
    workshop_.stager->copy(address(strand, to), address(strand, from), count * from.width,
                           call.stream);
  }
  if (!step.copies.empty()) strand.fence = workshop_.stager->fence(call.stream);
}

void Job::refuse(const transport::Parcel& parcel) const {
  const int rank = workshop_.monitor.rank();
  const transport::Stamp& theirs = *parcel.unexpected;
  if (theirs.signature != parcel.stamp.signature)
    health::mismatch_error(call.number, rank, call.signature, parcel.peer, theirs.signature)
        .raise();
  const std::vector<int> pair{std::min(rank, parcel.peer), std::max(rank, parcel.peer)};
  if (theirs.claim != parcel.stamp.claim) {
    throw MismatchError(concat("call ", call.number, ": in ", call.kind, ", rank ", parcel.peer,
                               " has ", theirs.claim, " × ", call.type, " for rank ", rank,
                               ", which expects ", parcel.stamp.claim),
                        pair, call.number);
  }
  throw MismatchError(concat("call ", call.number, ", ", describe(call.signature), ": ",
                             format_ranks(pair), " disagreed on an earlier call"),
                      pair, call.number);
}

}  // namespace allfold::multihost
