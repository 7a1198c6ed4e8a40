#include "net/symbolic.hpp"

#include <algorithm>
#include <bit>
#include <bitset>
#include <deque>
#include <map>
#include <set>
#include <span>
#include <stdexcept>

namespace allfold::test {
namespace {

using plan::BufferKind;
using plan::BufferRef;
using plan::PeerTransfer;
using Heard = std::bitset<1024>;

void require(bool holds, const char* otherwise) {
  if (!holds) throw std::logic_error(otherwise);
}

Symbol fold(std::span<const Symbol> operands) {
  if (operands.size() == 1) return operands[0];
  const std::size_t half = std::bit_floor(operands.size() - 1);
  Symbol left = fold(operands.first(half));
  const Symbol right = fold(operands.subspan(half));
  require(left.offset == right.offset && left.first + left.ranks == right.first &&
              left.ranks == static_cast<int>(std::bit_floor(
                                static_cast<unsigned>(left.ranks + right.ranks - 1))),
          "a fold is no node of the tree");
  left.ranks = static_cast<short>(left.ranks + right.ranks);
  return left;
}

class Machine {
 public:
  Machine(const std::vector<Call>& calls, const plan::MultihostTopology& topology,
          std::size_t bytes)
      : calls_(calls), topology_(topology), ranks_(calls.size()) {
    outcome_.bytes_sent.resize(topology.hosts.count());
    for (int index = 0; index < std::ssize(calls); ++index) {
      Rank& rank = ranks_[index];
      for (unsigned offset = 0; offset < bytes; ++offset)
        rank.input.push_back({static_cast<short>(index), 1, offset});
      rank.output.resize(bytes);
      rank.heard[index] = true;
    }
  }

  void run_chunk(std::size_t step, std::size_t chunk) {
    for (int index = 0; index < std::ssize(ranks_); ++index) {
      plan::MultihostPlan plan = plan::plan_across_hosts(calls_[index], topology_);
      plan.step = step;
      Rank& rank = ranks_[index];
      rank.schedule = plan::schedule_chunk(calls_[index], topology_, plan, index, chunk);
      rank.scratch.assign(rank.schedule.scratch_bytes, {});
      rank.step = 0;
      rank.start = chunk * step;
      outcome_.most_steps = std::max(outcome_.most_steps, rank.schedule.steps.size());
      outcome_.most_scratch = std::max(outcome_.most_scratch, rank.schedule.scratch_bytes);
    }
    for (int index = 0; index < std::ssize(ranks_); ++index) begin_step(index);
    for (; !ready_.empty(); ready_.pop_front()) end_step(ready_.front());
    for (const Rank& rank : ranks_)
      require(rank.step == rank.schedule.steps.size(), "a transfer is never matched");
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
    std::vector<Symbol> input, output, scratch;
    plan::Schedule schedule;
    std::size_t step = 0;
    std::size_t start = 0;
    std::size_t unmatched = 0;
    Heard heard, heard_before_step;
    std::set<int> remote_peers;
  };

  Symbol& at(int index, const BufferRef& place, std::size_t element) {
    Rank& rank = ranks_[index];
    if (place.buffer == BufferKind::scratch) return rank.scratch.at(place.after(element).offset);
    const bool is_input = place.buffer == BufferKind::input || calls_[index].in_place;
    return (is_input ? rank.input : rank.output).at(place.after(rank.start + element).offset);
  }

  Symbol read(int index, const BufferRef& place, std::size_t element) {
    const Symbol symbol = at(index, place, element);
    require(symbol.ranks != 0 && (symbol.partial != 0) == place.partial,
            "a read finds the wrong thing");
    return symbol;
  }

  void require_reachable(const BufferRef& place, std::size_t count) const {
    require(!topology_.staged || count == 0 || place.buffer == BufferKind::scratch,
            "the CPU touches a GPU's buffer");
  }

  void begin_step(int index) {
    Rank& rank = ranks_[index];
    if (rank.step == rank.schedule.steps.size()) return;
    const std::vector<PeerTransfer>& transfers = rank.schedule.steps[rank.step].transfers;
    rank.heard_before_step = rank.heard;
    rank.unmatched = transfers.size();
    if (transfers.empty()) ready_.push_back(index);
    for (const PeerTransfer& transfer : transfers) {
      require_reachable(transfer.place, transfer.count);
      auto& waiting = posted_[transfer.sends ? std::pair{index, transfer.peer}
                                             : std::pair{transfer.peer, index}];
      if (waiting.empty() || waiting.front().sends == transfer.sends) {
        waiting.push_back(transfer);
        continue;
      }
      const PeerTransfer other = waiting.front();
      waiting.erase(waiting.begin());
      deliver(transfer.sends ? transfer : other, transfer.sends ? other : transfer);
    }
  }

  void deliver(const PeerTransfer& send, const PeerTransfer& receive) {
    const int from = receive.peer;
    const int to = send.peer;
    require(send.count == receive.count && send.bytes() == receive.bytes() &&
                send.piece_count == receive.piece_count,
            "a send differs from its receive");
    for (std::size_t element = 0; element < send.count; ++element)
      at(to, receive.place, element) = read(from, send.place, element);
    ranks_[to].heard |= ranks_[from].heard_before_step;
    if (topology_.hosts.of(from) != topology_.hosts.of(to)) {
      outcome_.bytes_sent[topology_.hosts.of(from)] += send.bytes();
      ranks_[from].remote_peers.insert(to);
      ranks_[to].remote_peers.insert(from);
    }
    for (const int index : {from, to}) {
      if (--ranks_[index].unmatched == 0) ready_.push_back(index);
    }
  }

  void end_step(int index) {
    const plan::ScheduleStep& step = ranks_[index].schedule.steps[ranks_[index].step++];
    std::vector<Symbol> operands;
    for (const plan::Fold& each : step.folds) {
      require_reachable(each.to, each.count);
      for (std::size_t element = 0; element < each.count; ++element) {
        operands.clear();
        for (const BufferRef& place : each.operands) {
          require_reachable(place, 1);
          operands.push_back(read(index, place, element));
          require(place.partial || operands.back().ranks == 1, "a result is narrowed twice");
          require(
              place.partial || calls_[index].op != Op::premul_sum || operands.back().first == index,
              "an input meets another rank's scalar");
        }
        Symbol& result = at(index, each.to, element) = fold(operands);
        result.partial = each.to.partial ? 1 : 0;
      }
    }
    for (const auto& [from, to, count] : step.copies) {
      for (std::size_t element = 0; element < count; ++element)
        at(index, to, element) = read(index, from, element);
    }
    begin_step(index);
  }

  const std::vector<Call>& calls_;
  const plan::MultihostTopology& topology_;
  std::vector<Rank> ranks_;
  std::map<std::pair<int, int>, std::vector<PeerTransfer>> posted_;
  std::deque<int> ready_;
  Outcome outcome_;
};

}  // namespace

Outcome run_symbolically(const std::vector<Call>& calls, const plan::MultihostTopology& topology,
                         std::size_t bytes, std::size_t step) {
  std::size_t longest = calls[0].uneven ? 0 : calls[0].count;
  for (const Call& call : calls) {
    if (!call.uneven) continue;
    for (const Extent& piece :
         call.uneven->input.empty() ? call.uneven->output : call.uneven->input)
      longest = std::max(longest, piece.count);
  }
  Machine machine(calls, topology, bytes);
  for (std::size_t chunk = 0; chunk == 0 || chunk * step < longest; ++chunk)
    machine.run_chunk(step, chunk);
  return machine.finish();
}

}  // namespace allfold::test
