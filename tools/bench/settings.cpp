#include "bench/settings.hpp"

#include <algorithm>
#include <functional>
#include <map>

#include "util/text.hpp"

namespace allfold::bench {

const std::string_view usage = R"(usage: allfold-bench [COLLECTIVE,...] [OPTION]...

Times and checks collectives, and prints a line of JSON for each size.
`allfold bench` starts this program and makes tables of its output.

  --ranks N          start N ranks (default: be one rank of a launcher's job)
  --threads          start them as threads, not processes
  --bind             give each rank its own cores, if there are enough
  --find-hosts       only print, on every rank, which host each rank is on
  --host-of-rank H,...  what that printed (default: one host)
  --simulate-hosts   make those hosts out of this machine, with TCP over loopback between them
  --device D         cpu, cuda or cuda:INDEX
  --sizes BYTES,...  --datatype TYPE,...|all  --op OP,...|all  --root RANK
  --pairs FROM,TO,...  the messages of sendrecv; each use makes one more series
  --placement P      out, in or both
  --buffers B        ordinary, registered or allocator
  --rotate N         sets of buffers to use in turn
  --algorithm A      --protocol P  --relaxed
  --rivals A/P,...   also time Allfold forced to each of these, interleaved
  --against PEER     mpi[=LIBRARY] or ucc[=LIBRARY], under that MPI's launcher, or nccl[=LIBRARY]
  --warmup-iters N   --rounds N  --batches N (in a round)  --iters N (calls in a batch)
  --graph            replay each batch from a CUDA graph
  --kernel-between   run a small kernel on each rank before each call
  --no-check         --timeout SECONDS  --dry-run  --help
)";

namespace {

constexpr int most_ranks = 4096;
constexpr int most_repeats = 10'000;
constexpr std::size_t most_bytes = std::size_t{1} << 48;

constexpr std::array algorithms{Algorithm::automatic,         Algorithm::one_shot,
                                Algorithm::two_shot,          Algorithm::general,
                                Algorithm::multimem_one_shot, Algorithm::multimem_two_shot};
constexpr std::array protocols{Protocol::automatic, Protocol::ll, Protocol::simple,
                               Protocol::direct, Protocol::ll128};

using Text = std::string_view;

std::string quote(Text text) { return concat("'", text, "'"); }

template <class T>
T number(Text text, T least, T most) {
  const std::optional<T> value = parse_number<T>(text);
  if (value && *value >= least && *value <= most) return *value;
  throw Refusal(concat(quote(text), " is not a whole number from ", least, " to ", most));
}

std::size_t index_of(Text text, const std::vector<Text>& names) {
  const auto found = std::find(names.begin(), names.end(), text);
  if (found != names.end()) return found - names.begin();
  std::string choices;
  for (const Text choice : names) choices.append(choices.empty() ? "" : ", ").append(choice);
  throw Refusal(quote(text) + " is not one of " + choices);
}

template <class T, std::size_t N>
T named(Text text, const std::array<T, N>& values) {
  std::vector<Text> names(N);
  std::transform(values.begin(), values.end(), names.begin(), [](T value) { return name(value); });
  return values[index_of(text, names)];
}

template <class Read>
auto list_of(Text text, Read read) {
  std::vector<decltype(read(text))> values;
  for (std::size_t start = 0; start <= text.size();) {
    const std::size_t end = std::min(text.find(',', start), text.size());
    values.push_back(read(text.substr(start, end - start)));
    start = end + 1;
  }
  return values;
}

template <class T, std::size_t N>
std::vector<T> named_list(Text text, const std::array<T, N>& values) {
  if (text == "all") return {values.begin(), values.end()};
  return list_of(text, [&](Text item) { return named(item, values); });
}

std::vector<int> numbers_of(Text text) {
  return list_of(text, [](Text item) { return number(item, 0, most_ranks); });
}

std::vector<RankPair> pairs_of(Text text) {
  const std::vector<int> ranks = numbers_of(text);
  if (ranks.size() % 2 != 0) throw Refusal(quote(text) + " has an odd length");
  std::vector<RankPair> pairs;
  for (std::size_t i = 0; i < ranks.size(); i += 2) pairs.push_back({ranks[i], ranks[i + 1]});
  return pairs;
}

Choice choice_of(Text text) {
  const std::size_t slash = text.find('/');
  if (slash == Text::npos) throw Refusal(quote(text) + " is not ALGORITHM/PROTOCOL");
  return {named(text.substr(0, slash), algorithms), named(text.substr(slash + 1), protocols)};
}

void read_device(Text text, BenchSettings& settings) {
  constexpr Text indexed = "cuda:";
  settings.cuda = text.starts_with(indexed) || index_of(text, {"cpu", "cuda"}) == 1;
  if (text.starts_with(indexed)) settings.gpu = number(text.substr(indexed.size()), 0, most_ranks);
}

void read_peer(Text text, BenchSettings& settings) {
  const std::size_t equals = text.find('=');
  const Text kind = text.substr(0, equals);
  settings.peer = static_cast<PeerKind>(index_of(kind, {"none", "mpi", "ucc", "nccl", "gloo"}));
  if (equals != Text::npos) settings.peer_library = text.substr(equals + 1);
}

using Reader = std::function<void(Text)>;

Reader integer(int& field, int least, int most) {
  return [&field, least, most](Text text) { field = number(text, least, most); };
}

template <class Enum>
Reader enumerator(Enum& field, const std::vector<Text>& names) {
  return [&field, names](Text text) { field = static_cast<Enum>(index_of(text, names)); };
}

std::map<Text, Reader> options_of(BenchSettings& s) {
  const auto size = [](Text text) { return number(text, std::size_t{0}, most_bytes); };
  return {
      {"--ranks", integer(s.ranks, 1, most_ranks)},
      {"--host-of-rank", [&](Text text) { s.hosts = numbers_of(text); }},
      {"--device", [&](Text text) { read_device(text, s); }},
      {"--sizes", [&s, size](Text text) { s.sizes = list_of(text, size); }},
      {"--datatype", [&](Text text) { s.types = named_list(text, all_data_types); }},
      {"--op", [&](Text text) { s.ops = named_list(text, all_ops); }},
      {"--root", integer(s.root, 0, most_ranks)},
      {"--pairs", [&](Text text) { s.pair_lists.push_back(pairs_of(text)); }},
      {"--placement", enumerator(s.placement, {"out", "in", "both"})},
      {"--buffers", enumerator(s.buffers, {"ordinary", "registered", "allocator"})},
      {"--rotate", integer(s.buffer_sets, 1, most_repeats)},
      {"--algorithm", [&](Text text) { s.algorithm = named(text, algorithms); }},
      {"--protocol", [&](Text text) { s.protocol = named(text, protocols); }},
      {"--rivals", [&](Text text) { s.rivals = list_of(text, choice_of); }},
      {"--against", [&](Text text) { read_peer(text, s); }},
      {"--warmup-iters", integer(s.warm_ups, 0, most_repeats)},
      {"--rounds", integer(s.rounds, 1, most_repeats)},
      {"--batches", integer(s.batches, 1, most_repeats)},
      {"--iters", integer(s.calls, 1, most_repeats)},
      {"--timeout", integer(s.timeout_seconds, 1, 1'000'000)},
  };
}

void check_combination(const BenchSettings& settings) {
  const bool is_mpi = settings.peer == PeerKind::mpi || settings.peer == PeerKind::ucc;
  if (is_mpi && (settings.cuda || settings.threads))
    throw Refusal("MPI is compared on the CPU, with ranks as processes");
  if (settings.peer == PeerKind::gloo && (settings.graph || settings.threads))
    throw Refusal("Gloo is compared with ranks as processes, and without CUDA graphs");
  if (!settings.cuda && settings.kernel_between)
    throw Refusal("--kernel-between needs --device cuda");
  if (!settings.cuda && settings.peer == PeerKind::nccl) throw Refusal("NCCL needs --device cuda");
  if (!settings.rivals.empty() && settings.peer != PeerKind::none)
    throw Refusal("--rivals cannot be used with --against");
  if (!settings.cuda && settings.graph) throw Refusal("CUDA graphs need --device cuda");
  if (settings.simulates_hosts && !spans_hosts(settings))
    throw Refusal("--simulate-hosts needs several hosts in --host-of-rank");
  if (settings.simulates_hosts && settings.threads)
    throw Refusal("--simulate-hosts needs ranks as processes");
  if (settings.threads && settings.ranks == 0) {
    throw Refusal("--threads needs --ranks, and cannot run under a launcher");
  }
}

}  // namespace

BenchSettings parse_arguments(std::span<char* const> arguments) {
  BenchSettings settings;
  const std::map<Text, Reader> options = options_of(settings);
  const std::map<Text, std::pair<bool*, bool>> switches{
      {"--threads", {&settings.threads, true}},
      {"--bind", {&settings.bind, true}},
      {"--simulate-hosts", {&settings.simulates_hosts, true}},
      {"--graph", {&settings.graph, true}},
      {"--no-check", {&settings.check, false}},
      {"--dry-run", {&settings.dry_run, true}},
      {"--help", {&settings.help, true}},
      {"--find-hosts", {&settings.find_hosts, true}},
      {"--relaxed", {&settings.relaxed, true}},
      {"--kernel-between", {&settings.kernel_between, true}}};

  for (std::size_t i = 0; i < arguments.size(); ++i) {
    const std::string word = arguments[i];
    if (const auto found = switches.find(word); found != switches.end()) {
      *found->second.first = found->second.second;
    } else if (const auto option = options.find(word); option != options.end()) {
      if (++i == arguments.size()) throw Refusal(word + " needs a value");
      try {
        option->second(arguments[i]);
      } catch (const Refusal& refusal) {
        throw Refusal(word + ": " + refusal.what());
      }
    } else if (word.starts_with("-")) {
      throw Refusal("unknown option " + quote(word) + "; see --help");
    } else {
      settings.collectives = named_list(word, all_collectives);
    }
  }
  check_combination(settings);
  return settings;
}

}  // namespace allfold::bench
