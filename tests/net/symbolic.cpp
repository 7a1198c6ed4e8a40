#include "net/symbolic.hpp"

#include <algorithm>
#include <bit>
#include <bitset>
#include <deque>
#include <map>
#include <set>
#include <span>
#include <stdexcept>
#include <utility>

#include "util/math.hpp"

namespace allfold::test {
namespace {

using plan::BufferKind;
using plan::BufferRef;
using plan::OperationKind;
using plan::ScheduleOperation;
using Heard = std::bitset<1024>;
/// By byte offset. Padding holds nothing, and must reach no output.
using Symbols = std::vector<Symbol>;

void require(bool holds, const char* otherwise) {
  if (!holds) throw std::logic_error(otherwise);
}

Symbol fold(std::span<const Symbol> operands) {
  if (operands.size() == 1) return operands[0];
  const std::size_t half = std::bit_floor(operands.size() - 1);
  Symbol left = fold(operands.first(half));
  const Symbol right = fold(operands.subspan(half));
  if (left.ranks == 0 || right.ranks == 0) return {};
  require(left.offset == right.offset && left.first + left.ranks == right.first &&
              left.ranks == static_cast<int>(std::bit_floor(
                                static_cast<unsigned>(left.ranks + right.ranks - 1))),
          "a fold is no node of the tree");
  left.ranks = static_cast<short>(left.ranks + right.ranks);
  return left;
}

/// The rank itself, or its parts.
Extent leaves_of(const Call& call, int rank) {
  if (!call.parts) return {static_cast<std::size_t>(rank), 1};
  Extent leaves;
  for (const Subtree& subtree : call.parts->dealing.subtrees()) {
    if (subtree.rank <= rank) (subtree.rank < rank ? leaves.offset : leaves.count) += subtree.parts;
  }
  return leaves;
}

class Machine {
 public:
  Machine(const std::vector<Call>& calls, const plan::MultihostTopology& topology,
          std::size_t bytes, const Cutting& cutting, std::size_t chunks)
      : calls_(calls), topology_(topology), hosts_(topology.hosts), ranks_(calls.size()) {
    outcome_.bytes_sent.resize(hosts_.count());
    at_hop_.resize(hosts_.count());
    for (int index = 0; index < std::ssize(calls); ++index) {
      Rank& rank = ranks_[index];
      const auto [first, count] = leaves_of(calls[index], index);
      for (std::size_t leaf = first; leaf < first + count; ++leaf) {
        for (unsigned offset = 0; offset < bytes; ++offset)
          rank.input.push_back({static_cast<short>(leaf), 1, offset});
      }
      rank.output.resize(bytes);
      rank.heard[index] = true;

      plan::MultihostPlan plan = plan::plan_across_hosts(calls[index], topology);
      plan.grain = 1;
      plan.step = cutting.step;
      plan.chunks = chunks;
      if (cutting.uses_all_rails) plan.rails = hosts_.fewest_members();
      rank.schedule = plan::schedule_call(calls[index], topology, plan, index);
      rank.is_zero_copy = rank.schedule.allows_zero_copy && index % 3 != 1;
      outcome_.most_steps = std::max<std::size_t>(
          outcome_.most_steps,
          std::ranges::count_if(rank.schedule.operations, &ScheduleOperation::blocks));
    }
  }

  void run_chunk(std::size_t chunk) {
    chunk_ = chunk;
    for (int index = 0; index < std::ssize(ranks_); ++index) {
      Rank& rank = ranks_[index];
      rank.scratch.assign(rank.schedule.scratch_bytes, {});
      rank.network.assign(rank.schedule.network_bytes, {});
      rank.next = 0;
      rank.hops = 0;
      ready_.push_back(index);
    }
    for (; !ready_.empty(); ready_.pop_front()) run(ready_.front());
    for (const Rank& rank : ranks_) {
      require(rank.next == rank.schedule.operations.size() && !rank.is_blocked,
              "a transfer or a hop is never matched");
      require(rank.unmatched == 0, "a chunk ends before its transfers");
    }
  }

  Outcome finish() {
    for (int index = 0; index < std::ssize(ranks_); ++index) {
      Rank& rank = ranks_[index];
      outcome_.outputs.push_back(std::move(calls_[index].in_place ? rank.input : rank.output));
      outcome_.most_peers = std::max(outcome_.most_peers, rank.remote_peers.size());
      outcome_.heard_all.push_back(rank.heard.count() == ranks_.size());
    }
    return std::move(outcome_);
  }

 private:
  struct Rank {
    Symbols input, output, scratch, network, staging, staged;
    plan::Schedule schedule;
    bool is_zero_copy = false;
    std::size_t next = 0;
    int hops = 0;
    std::size_t unmatched = 0;
    bool is_blocked = false;
    bool is_waiting = false;
    /// What receives have brought counts only once the rank has waited for them.
    Heard heard, arriving;
    std::set<int> remote_peers;
  };

  struct Started {
    int rank;
    const ScheduleOperation* operation;
    Heard heard;
  };

  Symbol& at(int index, const ScheduleOperation& operation, int ref, std::size_t element) {
    Rank& rank = ranks_[index];
    const BufferRef& place = rank.schedule.refs[operation.first_ref + ref];
    const std::size_t skipped = element * (place.is_partial() ? sizeof(float) : 1);
    const std::size_t in_caller = place.offset + skipped + chunk_ * operation.length.stride;
    const auto growing = [&](Symbols& symbols, std::size_t start) -> Symbol& {
      if (symbols.size() <= start + skipped) symbols.resize(start + skipped + 1);
      return symbols[start + skipped];
    };
    switch (place.buffer) {
      case BufferKind::input: return rank.input.at(in_caller);
      case BufferKind::output:
        return (calls_[index].in_place ? rank.input : rank.output).at(in_caller);
      case BufferKind::scratch: return rank.scratch.at(place.offset + skipped);
      case BufferKind::network: return rank.network.at(place.offset + skipped);
      case BufferKind::staging: return growing(rank.staging, place.offset);
      default: break;
    }
    Rank& owner = ranks_[hosts_.members(hosts_.of(index)).at(place.owner)];
    require(rank.hops > 0, "a rank reads its host's memory before a hop");
    if (place.buffer == BufferKind::staged) return growing(owner.staged, place.offset);
    require(rank.hops == 1, "an input is read after the second hop");
    return owner.is_zero_copy ? owner.input.at(in_caller) : growing(owner.staged, place.staged_at);
  }

  Symbol read(int index, const ScheduleOperation& operation, int ref, std::size_t element) {
    const Symbol symbol = at(index, operation, ref, element);
    const BufferRef& place = ranks_[index].schedule.refs[operation.first_ref + ref];
    require(symbol.ranks == 0 || (symbol.partial != 0) == place.is_partial(),
            "a read finds the wrong thing");
    return symbol;
  }

  void run(int index) {
    Rank& rank = ranks_[index];
    const std::vector<ScheduleOperation>& operations = rank.schedule.operations;
    for (rank.is_blocked = false; !rank.is_blocked && rank.next < operations.size();) {
      const std::size_t first = rank.next++;
      const ScheduleOperation& operation = operations[first];
      if (operation.is_copy()) {
        while (rank.next < operations.size() && operations[rank.next].is_copy() &&
               !operations[rank.next - 1].is_awaited)
          ++rank.next;
        copy(index, std::span{operations}.subspan(first, rank.next - first));
      } else if (operation.kind == OperationKind::fold) {
        reduce(index, operation);
      } else if (operation.is_transfer()) {
        start(index, operation);
      } else {
        rank.is_blocked = true;
        operation.kind == OperationKind::hop ? arrive(index) : wait(index);
      }
    }
  }

  /// Backwards, since they must not depend on each other.
  void copy(int index, std::span<const ScheduleOperation> copies) {
    for (auto each = copies.rbegin(); each != copies.rend(); ++each) {
      if (each->kind == OperationKind::offer && ranks_[index].is_zero_copy) continue;
      for (std::size_t element = 0; element < each->length.in_chunk(chunk_); ++element) {
        const Symbol symbol = read(index, *each, 1, element);
        at(index, *each, 0, element) = symbol;
      }
    }
  }

  void reduce(int index, const ScheduleOperation& operation) {
    const BufferRef* places = &ranks_[index].schedule.refs[operation.first_ref];
    const Extent own = leaves_of(calls_[index], index);
    std::vector<Symbol> operands;
    for (std::size_t element = 0; element < operation.length.in_chunk(chunk_); ++element) {
      operands.clear();
      for (int ref = 1; ref < operation.refs; ++ref) {
        const Symbol operand = operands.emplace_back(read(index, operation, ref, element));
        if (places[ref].is_partial() || operand.ranks == 0) continue;
        require(operand.ranks == 1, "a result is narrowed twice");
        require(calls_[index].op != Op::premul_sum || operand.first - own.offset < own.count,
                "an input meets another rank's scalar");
      }
      Symbol& result = at(index, operation, 0, element) = fold(operands);
      result.partial = places[0].is_partial() && result.ranks != 0 ? 1 : 0;
    }
  }

  void arrive(int index) {
    const std::vector<int>& members = hosts_.members(hosts_.of(index));
    require(members.size() > 1, "a rank hops by itself");
    std::size_t& arrived = at_hop_[hosts_.of(index)];
    if (++arrived < members.size()) return;
    arrived = 0;
    Heard heard;
    for (const int member : members) heard |= ranks_[member].heard;
    for (const int member : members) {
      Rank& rank = ranks_[member];
      rank.heard = heard;
      rank.staged = std::exchange(rank.staging, {});
      ++rank.hops;
      ready_.push_back(member);
    }
  }

  void wait(int index) {
    Rank& rank = ranks_[index];
    rank.is_waiting = rank.unmatched != 0;
    if (rank.is_waiting) return;
    rank.heard |= rank.arriving;
    ready_.push_back(index);
  }

  void start(int index, const ScheduleOperation& operation) {
    if (chunk_ > 0 && operation.length.in_chunk(chunk_) == 0) return;
    Rank& rank = ranks_[index];
    const BufferKind buffer = rank.schedule.refs[operation.first_ref].buffer;
    require(buffer == BufferKind::network ||
                (!topology_.stages_transfers && buffer != BufferKind::scratch),
            "a transfer uses memory that the network cannot reach");
    require(hosts_.of(operation.peer) != hosts_.of(index), "a transfer stays on its host");
    ++rank.unmatched;
    const bool sends = operation.kind == OperationKind::send;
    const int peer = operation.peer;
    auto& waiting = started_[sends ? std::pair{index, peer} : std::pair{peer, index}];
    const Started own{index, &operation, rank.heard};
    if (waiting.empty() || waiting.front().rank == index) return waiting.push_back(own);
    const Started other = waiting.front();
    waiting.erase(waiting.begin());
    deliver(sends ? own : other, sends ? other : own);
  }

  void deliver(const Started& send, const Started& receive) {
    const auto bytes_of = [&](const Started& end) {
      const bool partial = ranks_[end.rank].schedule.refs[end.operation->first_ref].is_partial();
      return end.operation->length.in_chunk(chunk_) * (partial ? sizeof(float) : 1);
    };
    require(bytes_of(send) == bytes_of(receive) &&
                send.operation->length.total == receive.operation->length.total,
            "a send differs from its receive");
    for (std::size_t element = 0; element < send.operation->length.in_chunk(chunk_); ++element) {
      const Symbol symbol = read(send.rank, *send.operation, 0, element);
      at(receive.rank, *receive.operation, 0, element) = symbol;
    }
    ranks_[receive.rank].arriving |= send.heard;
    outcome_.bytes_sent[hosts_.of(send.rank)] += bytes_of(send);
    for (const Started* end : {&send, &receive}) {
      Rank& rank = ranks_[end->rank];
      rank.remote_peers.insert(end->operation->peer);
      if (--rank.unmatched == 0 && rank.is_waiting) wait(end->rank);
    }
  }

  const std::vector<Call>& calls_;
  const plan::MultihostTopology& topology_;
  const plan::Hosts& hosts_;
  std::vector<Rank> ranks_;
  std::size_t chunk_ = 0;
  /// By host.
  std::vector<std::size_t> at_hop_;
  /// By sender and receiver.
  std::map<std::pair<int, int>, std::vector<Started>> started_;
  std::deque<int> ready_;
  Outcome outcome_;
};

}  // namespace

Outcome run_symbolically(const std::vector<Call>& calls, const plan::MultihostTopology& topology,
                         std::size_t bytes, const Cutting& cutting) {
  std::size_t longest = calls[0].uneven ? 0 : calls[0].count;
  for (const Call& call : calls) {
    if (!call.uneven) continue;
    for (const Extent& piece :
         call.uneven->input.empty() ? call.uneven->output : call.uneven->input)
      longest = std::max(longest, piece.count);
  }
  const std::size_t chunks = longest == 0 ? 1 : divide_up(longest, cutting.step);
  Machine machine(calls, topology, bytes, cutting, chunks);
  for (std::size_t chunk = 0; chunk < chunks; ++chunk) machine.run_chunk(chunk);
  return machine.finish();
}

}  // namespace allfold::test
