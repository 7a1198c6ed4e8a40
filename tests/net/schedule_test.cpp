// The schedules across hosts, proved on symbols. Elements are float8: one byte, four as partials.
#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <functional>
#include <random>

#include "core/fold.hpp"
#include "core/route.hpp"
#include "net/symbolic.hpp"

namespace allfold::test {
namespace {

enum class Spread : std::uint8_t { eight_a_host, one_a_host, uneven, round_robin, random };
constexpr std::array spreads{Spread::eight_a_host, Spread::one_a_host, Spread::uneven,
                             Spread::round_robin, Spread::random};

plan::Hosts place(int ranks, Spread spread) {
  std::mt19937 random(ranks);
  std::vector<std::uint64_t> keys(ranks);
  for (int rank = 1; rank < ranks; ++rank) {
    const std::array<std::uint64_t, 5> choices{
        rank / 8U, rank + 0U, keys[rank - 1] + (random() % 5 == 0 ? 1 : 0), rank % (2U + ranks / 8),
        random() % (2U + ranks / 8)};
    keys[rank] = choices[static_cast<std::size_t>(spread)];
  }
  if (std::ranges::count(keys, 0) == ranks) keys.back() = 1;
  return plan::Hosts(keys);
}

plan::MultihostTopology topology_of(int ranks, Spread spread,
                                    Algorithm forced = Algorithm::automatic, bool on_gpus = false) {
  plan::MultihostTopology topology(place(ranks, spread));
  topology.forced = forced;
  topology.on_gpus = topology.stages_transfers = on_gpus;
  if (on_gpus) topology.limits = plan::LaneLimits::on_gpus(16, 8 << 20, 4);
  return topology;
}

/// Where a host's ranks are scattered over the tree, the one on a rail speaks for all of them.
std::size_t peers_factor(Spread spread) { return spread >= Spread::uneven ? 2 : 1; }

Symbol symbol(int first, int ranks, std::size_t offset) {
  return {static_cast<short>(first), static_cast<short>(ranks), static_cast<unsigned>(offset)};
}

/// Some are empty.
std::size_t uneven_count(int a, int b = 0) { return (3 * a + 5 * b + 1) % 4; }

std::vector<Extent> lay_out(int ranks, const std::function<std::size_t(int)>& count_of) {
  std::vector<Extent> pieces{{0, count_of(0)}};
  for (int rank = 1; rank < ranks; ++rank)
    pieces.push_back({pieces.back().offset + pieces.back().count, count_of(rank)});
  return pieces;
}

Call call_of(Call call, int rank, int ranks) {
  call.type = DataType::float8_e4m3;
  const auto even = [&] { return lay_out(ranks, [](int peer) { return uneven_count(peer); }); };
  if (call.kind == CallKind::reduce_scatter_uneven)
    call.uneven = std::make_shared<UnevenPieces>(UnevenPieces{even(), {}});
  if (call.kind == CallKind::all_gather_uneven)
    call.uneven = std::make_shared<UnevenPieces>(UnevenPieces{{}, even()});
  if (call.kind == CallKind::all_to_all_uneven) {
    call.uneven = std::make_shared<UnevenPieces>(
        UnevenPieces{lay_out(ranks, [&](int to) { return uneven_count(rank, to); }),
                     lay_out(ranks, [&](int from) { return uneven_count(from, rank); })});
  }
  return call;
}

std::vector<Symbol> expected_output(const std::vector<Call>& calls, int rank) {
  const Call& call = calls[rank];
  const int ranks = static_cast<int>(calls.size());
  std::vector<Symbol> output;
  const auto add = [&](int first, int many, Extent piece) {
    for (std::size_t at = 0; at < piece.count; ++at)
      output.push_back(symbol(first, many, piece.offset + at));
  };
  if ((call.kind == CallKind::reduce || call.kind == CallKind::gather) && rank != call.root)
    return {};
  const int leaves = call.fold_rule(ranks).leaves;
  switch (call.kind) {
    case CallKind::all_reduce:
    case CallKind::reduce: add(0, leaves, {0, call.count}); break;
    case CallKind::reduce_scatter:
    case CallKind::reduce_scatter_uneven: add(0, leaves, call.input_piece(rank)); break;
    case CallKind::broadcast: add(call.root, 1, {0, call.count}); break;
    case CallKind::scatter: add(call.root, 1, call.input_piece(rank)); break;
    case CallKind::all_to_all:
    case CallKind::all_to_all_uneven:
      for (int from = 0; from < ranks; ++from) add(from, 1, calls[from].input_piece(rank));
      break;
    default:
      for (int from = 0; from < ranks; ++from) add(from, 1, {0, call.output_piece(from).count});
  }
  return output;
}

void add_parts(Call& call, std::span<const int> counts, DataType output_type, std::size_t stride) {
  call.parts =
      std::make_shared<CallParts>(CallParts{{counts, call.type, call.op}, output_type, stride});
}

/// Most ranks have a few, some have none, and now and then one has many.
std::vector<int> random_dealing(int ranks, std::mt19937_64& random) {
  std::vector<int> counts(ranks);
  const unsigned idle = random() % 5;
  for (int& count : counts) count = random() % 4 < idle ? 0 : static_cast<int>(1 + random() % 5);
  counts[random() % ranks] += random() % 4 == 0 ? static_cast<int>(1 + random() % 100) : 1;
  return counts;
}

Outcome prove(const Call& model, const plan::MultihostTopology& topology, const Cutting& cutting,
              std::span<const int> parts = {}) {
  const int ranks = topology.hosts.ranks();
  SCOPED_TRACE(testing::Message() << name(model.kind) << " (" << static_cast<int>(model.kind)
                                  << ") of " << model.count << ", root " << model.root << ", on "
                                  << ranks << " ranks and " << topology.hosts.count() << " hosts");
  std::vector<Call> calls;
  calls.reserve(ranks);
  for (int rank = 0; rank < ranks; ++rank) calls.push_back(call_of(model, rank, ranks));
  const bool whole = model.kind == CallKind::all_reduce || model.kind == CallKind::reduce ||
                     model.kind == CallKind::broadcast;
  const std::size_t bytes = whole ? model.count : ranks * (calls[0].uneven ? 3 : model.count);
  for (Call& call : calls) {
    if (!parts.empty()) add_parts(call, parts, call.type, bytes);
  }
  Outcome outcome;
  EXPECT_NO_THROW(outcome = run_symbolically(calls, topology, bytes, cutting));
  const bool to_root = model.kind == CallKind::reduce || model.kind == CallKind::gather;
  for (int rank = 0; rank < std::ssize(outcome.outputs); ++rank) {
    std::vector<Symbol> expected = expected_output(calls, rank);
    expected.resize(bytes);
    EXPECT_TRUE(outcome.outputs[rank] == expected) << "rank " << rank;
    EXPECT_TRUE(outcome.heard_all[rank] || (to_root && rank != model.root && !topology.on_gpus))
        << "rank " << rank;
    if (testing::Test::HasFailure()) break;
  }
  return outcome;
}

TEST(Schedules, EveryCallOnFewRanks) {
  for (const int ranks : {2, 3, 4, 5, 6, 7, 8, 9, 11, 16, 17, 24, 37}) {
    for (const Spread spread : spreads) {
      for (int kind = 1; kind <= static_cast<int>(CallKind::barrier) && !HasFailure(); ++kind) {
        for (int variant = 0; variant < 16; ++variant) {
          const Call call{
              .kind = static_cast<CallKind>(kind),
              .op = variant / 4 == 2 && is_reduction(static_cast<CallKind>(kind)) ? Op::premul_sum
                                                                                  : Op::sum,
              .root = variant * 5 % ranks,
              .count = variant / 4 == 3 || kind == static_cast<int>(CallKind::barrier) ? 0U : 7U,
              .in_place = variant / 4 == 1 &&
                          overwrites_input_in_place(static_cast<CallKind>(kind)) &&
                          !is_uneven(static_cast<CallKind>(kind))};
          prove(call,
                topology_of(ranks, spread,
                            variant % 2 == 0 ? Algorithm::one_shot : Algorithm::two_shot,
                            variant % 4 >= 2),
                {variant % 3 == 0 ? 2U : 5U, variant % 5 != 0});
        }
      }
    }
  }
}

TEST(Schedules, AllReduceIsTheContractsTreeOnUpTo1024Ranks) {
  std::vector<int> sizes{100, 127, 128, 129, 200, 513, 777, 1023, 1024};
  for (int ranks = 2; ranks <= 66; ++ranks) sizes.push_back(ranks);
  for (const int ranks : sizes) {
    for (const Spread spread : spreads) {
      for (const Algorithm algorithm : {Algorithm::one_shot, Algorithm::two_shot}) {
        const std::size_t count = algorithm == Algorithm::one_shot ? 2 : ranks + 3;
        const Outcome outcome =
            prove({.kind = CallKind::all_reduce, .count = count, .in_place = ranks % 2 == 0},
                  topology_of(ranks, spread, algorithm, ranks % 3 == 0), {count});
        const std::size_t levels = std::bit_width(static_cast<unsigned>(ranks - 1));
        EXPECT_LE(outcome.most_steps, 4 * levels);
        EXPECT_LE(outcome.most_peers, 6 * levels * peers_factor(spread));
        if (HasFailure()) return;
      }
    }
  }
}

TEST(Schedules, TheOtherCallsNeedFewConnectionsOnManyRanks) {
  for (const int ranks : {513, 1024}) {
    for (const Spread spread :
         {Spread::eight_a_host, Spread::one_a_host, Spread::uneven, Spread::random}) {
      for (const CallKind kind : {CallKind::reduce, CallKind::reduce_scatter, CallKind::all_gather,
                                  CallKind::gather, CallKind::scatter, CallKind::broadcast}) {
        const std::size_t count = kind == CallKind::reduce ? ranks : 1;
        EXPECT_LE(
            prove({.kind = kind, .root = 77, .count = count}, topology_of(ranks, spread), {count})
                .most_peers,
            60 * peers_factor(spread));
      }
    }
  }
}

TEST(Schedules, AHostSendsItsPartialsOnceAndItsResultsOnce) {
  constexpr std::size_t count = 1024;
  for (const std::size_t hosts : {2, 16, 128}) {
    const Outcome outcome =
        prove({.kind = CallKind::all_reduce, .count = count},
              topology_of(8 * static_cast<int>(hosts), Spread::eight_a_host, Algorithm::two_shot),
              {count});
    for (const std::size_t sent : outcome.bytes_sent)
      EXPECT_EQ(sent, (4 + 1) * count * (hosts - 1) / hosts);
  }
}

TEST(Schedules, PartsMakeOneTreeHoweverTheyAreDealt) {
  std::mt19937_64 random(2);
  for (const int ranks : {2, 3, 4, 5, 8, 11, 17, 40}) {
    for (const Spread spread : spreads) {
      for (int variant = 0; variant < 64 && !HasFailure(); ++variant) {
        const Call call{.kind = static_cast<CallKind>(1 + variant % 4),
                        .op = random() % 4 == 0 ? Op::premul_sum : Op::sum,
                        .root = static_cast<int>(random() % ranks),
                        .count = random() % 8 == 0 ? 0U : 7U};
        const Algorithm algorithm =
            variant / 4 % 2 == 0 ? Algorithm::one_shot : Algorithm::two_shot;
        const std::vector<int> parts = random_dealing(ranks, random);
        SCOPED_TRACE(testing::PrintToString(parts));
        prove(call, topology_of(ranks, spread, algorithm, variant / 8 % 2 == 0),
              {variant % 3 == 0 ? 2U : 5U, variant % 5 != 0}, parts);
      }
    }
  }
}

TEST(Schedules, AHostSendsOnlyTheSubtreesOfItsParts) {
  constexpr std::size_t count = 1024;
  const auto sent = [](const std::vector<int>& parts) {
    return prove({.kind = CallKind::all_reduce, .count = count},
                 topology_of(16, Spread::eight_a_host, Algorithm::two_shot), {count}, parts)
        .bytes_sent;
  };
  // Each host has one subtree, however its ranks share that.
  EXPECT_EQ(sent({3, 0, 9, 1, 1, 2, 5, 11, 0, 0, 0, 32, 0, 0, 0, 0}),
            std::vector(2, (4 + 1) * count / 2));
  // A host with no parts sends nothing, and gets only results.
  EXPECT_EQ(sent({3, 3, 2, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0}),
            (std::vector<std::size_t>{count, 0}));
}

void expect_to_fit(const Call& call, const plan::MultihostTopology& topology, int rank) {
  const plan::LaneLimits& limits = topology.limits;
  const plan::MultihostPlan plan = plan::plan_across_hosts(call, topology);
  const plan::Schedule schedule = plan::schedule_call(call, topology, plan, rank);
  SCOPED_TRACE(testing::Message() << name(call.kind) << " of " << call.count << " "
                                  << name(call.type) << " on rank " << rank << " of "
                                  << topology.hosts.ranks());
  EXPECT_GE(plan.chunks * plan.step, call.count);
  EXPECT_LE(schedule.scratch_bytes, limits.scratch_bytes);
  EXPECT_LE(schedule.network_bytes, limits.network_bytes);
  for (const plan::ScheduleOperation& operation : schedule.operations) {
    for (const plan::BufferRef& place :
         std::span{schedule.refs}.subspan(operation.first_ref, operation.refs)) {
      if (place.buffer < plan::BufferKind::staging) continue;
      const std::size_t width = plan::width_of(place.content, call);
      const std::size_t start =
          place.buffer == plan::BufferKind::offered ? place.staged_at : place.offset;
      ASSERT_LE(start + operation.length.count * width, limits.staging_bytes);
    }
  }
}

TEST(Schedules, ScratchMemoryDoesNotGrowWithTheMessage) {
  std::mt19937_64 random(1);
  for (const int ranks : {2, 3, 4, 7, 8, 9, 16, 24, 65, 512}) {
    for (const Spread spread : spreads) {
      for (const Algorithm forced : {Algorithm::one_shot, Algorithm::two_shot}) {
        for (const bool on_gpus : {false, true}) {
          const plan::MultihostTopology topology = topology_of(ranks, spread, forced, on_gpus);
          for (int kind = 1; kind < static_cast<int>(CallKind::barrier) && !HasFailure(); ++kind) {
            if (is_uneven(static_cast<CallKind>(kind))) continue;
            for (const DataType type :
                 {DataType::float8_e4m3, DataType::bfloat16, DataType::float64}) {
              const bool is_premultiplied =
                  is_reduction(static_cast<CallKind>(kind)) && random() % 2 == 0;
              expect_to_fit({.kind = static_cast<CallKind>(kind),
                             .type = type,
                             .op = is_premultiplied ? Op::premul_sum : Op::sum,
                             .root = static_cast<int>(random() % ranks),
                             .count = random() >> (30 + random() % 20)},
                            topology, static_cast<int>(random() % ranks));
            }
          }
        }
      }
    }
  }
}

TEST(Schedules, NorWithTheParts) {
  std::mt19937_64 random(3);
  constexpr std::array floats{DataType::float8_e4m3, DataType::bfloat16, DataType::float32};
  for (const int ranks : {2, 3, 4, 7, 9, 24, 65}) {
    for (const Spread spread : spreads) {
      for (int variant = 0; variant < 120 && !HasFailure(); ++variant) {
        Call call{.kind = static_cast<CallKind>(1 + variant % 3),
                  .type = floats.at(random() % 3),
                  .op = std::array{Op::sum, Op::premul_sum, Op::max}.at(random() % 3),
                  .root = static_cast<int>(random() % ranks),
                  .count = random() >> (30 + random() % 20)};
        const std::vector<int> parts = random_dealing(ranks, random);
        SCOPED_TRACE(testing::PrintToString(parts));
        add_parts(call, parts, floats.at(random() % 3), call.count * ranks * 4);
        const Algorithm algorithm =
            variant / 3 % 2 == 0 ? Algorithm::one_shot : Algorithm::two_shot;
        expect_to_fit(call, topology_of(ranks, spread, algorithm, variant / 6 % 2 == 0),
                      static_cast<int>(random() % ranks));
      }
    }
  }
}

TEST(CollectiveTable, RefusesRowsThatNoAlgorithmServes) {
  using enum CollectiveRow::Flag;
  const auto row = [](Flow flow, unsigned flags) {
    return CollectiveRow{CallKind::broadcast, "new", flow, flags};
  };
  EXPECT_TRUE(has_algorithm(row(Flow::from_root, scatters)));
  EXPECT_FALSE(has_algorithm(row(Flow::among_all, 0)));
  EXPECT_FALSE(has_algorithm(row(Flow::to_root, gathers | uneven)));
  EXPECT_FALSE(has_algorithm(row(Flow::from_root, reduces)));
  EXPECT_FALSE(has_algorithm(row(Flow::to_peer, 0)));

  EXPECT_TRUE(has_consistent_peers(row(Flow::from_root, 0)));
  // Many senders for one buffer, a send that nobody receives, and no transfer at all.
  EXPECT_FALSE(has_consistent_peers(row(Flow::among_all, 0)));
  EXPECT_FALSE(has_consistent_peers(row(Flow::to_peer, 0)));
  EXPECT_FALSE(has_consistent_peers(row(Flow::none, 0)));
}

TEST(Schedules, TheProofNoticesRanksThatDisagree) {
  const plan::MultihostTopology topology = topology_of(4, Spread::one_a_host);
  std::vector<Call> calls(4, Call{.kind = CallKind::broadcast, .count = 2});
  calls[3].root = 2;
  EXPECT_THROW(run_symbolically(calls, topology, 2, {2}), std::logic_error);
}

}  // namespace
}  // namespace allfold::test
