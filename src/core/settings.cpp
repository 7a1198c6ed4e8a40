#include "core/settings.hpp"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <set>

#include "allfold/error.hpp"
#include "allfold/unique_id.hpp"
#include "util/process.hpp"
#include "util/text.hpp"

namespace allfold {

static std::string_view name(LogLevel level) {
  static constexpr std::array names{"off", "warn", "info"};
  return name_in(names, level);
}

static std::string_view name(GpuLink link) {
  static constexpr std::array names{"automatic", "peer", "host"};
  return name_in(names, link);
}

namespace {

/// What is wrong with a value, as the end of a sentence about it; nothing if it was taken.
using Complaint = std::optional<std::string>;

std::string suggest(std::string_view value, std::span<const std::string_view> valid) {
  std::string all;
  for (const std::string_view word : valid) all += concat(all.empty() ? "" : ", ", word);
  return concat("is not valid; did you mean ", nearest(value, valid), "? (Valid: ", all, ")");
}

template <auto Field, auto Last>
Complaint read_word(const std::string& value, Settings& settings) {
  using Enum = decltype(Last);
  std::vector<std::string_view> valid;
  for (int i = 0; i <= static_cast<int>(Last); ++i) valid.push_back(name(static_cast<Enum>(i)));
  std::string word = value == "auto" ? "automatic" : value;
  std::ranges::replace(word, '-', '_');
  const auto found = std::ranges::find(valid, word);
  if (found == valid.end()) return suggest(value, valid);
  settings.*Field = static_cast<Enum>(found - valid.begin());
  return {};
}

Complaint read_device(const std::string& value, Settings& settings) {
  static constexpr std::array<std::string_view, 3> examples{"cuda", "cpu", "cuda:0"};
  settings.device = DeviceName::parse(value);
  if (settings.device) return {};
  return suggest(value == "gpu" ? "cuda" : value, examples);
}

template <auto Field>
Complaint read_text(const std::string& value, Settings& settings) {
  constexpr std::size_t longest = 4096;
  if (value.size() > longest) return concat("has more than ", longest, " bytes");
  settings.*Field = value;
  return {};
}

template <auto Field>
Complaint read_seconds(const std::string& value, Settings& settings) {
  const auto seconds = parse_number<double>(value);
  if (!seconds || !(*seconds > 0)) return "is not a positive number of seconds, such as 600 or 0.5";
  settings.*Field = Seconds{*seconds};
  return {};
}

Complaint parse_switch(const std::string& value, bool& is_on) {
  static constexpr std::array<std::string_view, 8> words{"0",   "1",  "false", "true",
                                                         "off", "on", "no",    "yes"};
  const auto* found = std::ranges::find(words, value == "y" ? "yes" : value == "n" ? "no" : value);
  if (found == words.end()) return suggest(value, words);
  is_on = (found - words.begin()) % 2 == 1;
  return {};
}

template <bool Settings::*Field>
Complaint read_switch(const std::string& value, Settings& settings) {
  return parse_switch(value, settings.*Field);
}

/// NCCL takes any number but 0 for yes.
Complaint read_ib_disable(const std::string& value, Settings& settings) {
  return parse_switch(parse_number<int>(value).value_or(0) != 0 ? "1" : value,
                      settings.rdma_disabled);
}

/// NCCL takes a path's name or its number, and any higher number for the last.
Complaint read_gdr_level(const std::string& value, Settings& settings) {
  static constexpr std::array<std::string_view, 5> names{"loc", "pix", "pxb", "phb", "sys"};
  const auto* found = std::ranges::find(names, value);
  const int level = found != names.end() ? static_cast<int>(found - names.begin())
                                         : parse_number<int>(value).value_or(-1);
  if (level < 0) return suggest(value, names);
  settings.gpu_direct_path =
      static_cast<PciPath>(std::min(level, static_cast<int>(PciPath::system)));
  return {};
}

Complaint read_gpu_direct_rdma(const std::string& value, Settings& settings) {
  bool is_on = true;
  Complaint complaint = parse_switch(value, is_on);
  settings.gpu_direct_path =
      is_on ? std::max(settings.gpu_direct_path, PciPath::switches) : PciPath::none;
  return complaint;
}

Complaint read_p2p_disable(const std::string& value, Settings& settings) {
  bool is_disabled = false;
  Complaint complaint = parse_switch(value, is_disabled);
  if (is_disabled) settings.gpu_link = GpuLink::host;
  return complaint;
}

Complaint read_family(const std::string& value, Settings& settings) {
  if (value != "af_inet" && value != "af_inet6") return "is neither AF_INET nor AF_INET6";
  settings.family = value == "af_inet" ? AddressFamily::ipv4 : AddressFamily::ipv6;
  return {};
}

Complaint read_first_epoch(const std::string& value, Settings& settings) {
  const auto epoch = parse_number<std::uint64_t>(value);
  if (!epoch || *epoch >> 62U != 0) return "is not a whole number below 2^62";
  settings.first_epoch = *epoch;
  return {};
}

template <int Least, int Most>
Complaint check_count(const std::string& value, Settings& /*settings*/) {
  const int count = parse_number<int>(value).value_or(-1);
  if (count >= Least && count <= Most) return {};
  return concat("is not a whole number from ", Least, " to ", Most);
}

Complaint read_gpu_blocks(const std::string& value, Settings& settings) {
  settings.gpu_blocks = parse_number<int>(value).value_or(0);
  return check_count<0, 1 << 16>(value, settings);
}

Complaint read_trace(const std::string& value, Settings& settings) {
  bool is_on = false;
  const std::string word = normalised(value);
  if (word != "none" && parse_switch(word, is_on)) {
    if (value.find_first_of("\"'~") == 0)
      return "starts with a character that only a shell reads; give the plain path, or 1";
    return read_text<&Settings::trace_folder>(value, settings);
  }
  settings.trace_folder = is_on ? "allfold-trace" : "";
  return {};
}

Complaint read_trace_calls(const std::string& value, Settings& settings) {
  settings.trace_calls = parse_number<int>(value).value_or(0);
  return check_count<16, 1 << 24>(value, settings);
}

Complaint read_logical_gpus(const std::string& value, Settings& settings) {
  constexpr std::size_t most = 16;
  std::vector<std::string> rows(1);
  for (const char letter : value)
    letter == ',' ? rows.push_back({}) : rows.back().push_back(letter);
  const auto is_valid = [&](const std::string& row) {
    return row.size() == rows.size() && row.find_first_not_of("np-") == row.npos;
  };
  if (rows.size() > most || !std::ranges::all_of(rows, is_valid))
    return concat("is not a square of n, p and - with up to ", most, " rows, such as np-,pn-,--n");
  settings.logical_gpus = std::move(rows);
  return {};
}

Complaint read_failure_grace(const std::string& value, Settings& settings) {
  const auto seconds = parse_number<double>(value);
  if (!seconds || !(*seconds > 0 && *seconds <= 86400))
    return "is not a number of seconds above 0 and up to 86400";
  settings.failure_grace = Seconds{*seconds};
  return {};
}

Complaint check_id(const std::string& value, Settings& /*settings*/) {
  constexpr std::size_t digits = 2 * sizeof(UniqueId);
  if (value.size() == digits && value.find_first_not_of("0123456789abcdef") == value.npos)
    return {};
  return concat("is not the ", digits, " hexadecimal digits of a unique id");
}

struct Variable {
  std::string_view name;
  Complaint (*read)(const std::string& value, Settings& settings);
  bool keeps_case = false;
};

constexpr std::array variables{
    Variable{"ALLFOLD_LOG", read_word<&Settings::log, LogLevel::info>},
    Variable{"ALLFOLD_DEVICE", read_device},
    Variable{"ALLFOLD_TIMEOUT", read_seconds<&Settings::timeout>},
    Variable{"ALLFOLD_WARN_AFTER", read_seconds<&Settings::warn_after>},
    Variable{"ALLFOLD_ALGORITHM", read_word<&Settings::algorithm, Algorithm::multimem_two_shot>},
    Variable{"ALLFOLD_PROTOCOL", read_word<&Settings::protocol, Protocol::ll128>},
    Variable{"ALLFOLD_INSTRUCTION_SET",
             read_word<&Settings::instruction_set, InstructionSet::neon>},
    Variable{"ALLFOLD_RELAXED", read_switch<&Settings::relaxed>},
    Variable{"ALLFOLD_CHECK_FINITE", read_switch<&Settings::check_finite>},
    Variable{"ALLFOLD_TRACE", read_trace, true},
    Variable{"ALLFOLD_TRACE_CALLS", read_trace_calls},
    Variable{"ALLFOLD_TUNING", read_text<&Settings::tuning_path>, true},
    Variable{"ALLFOLD_FIRST_EPOCH", read_first_epoch},
    Variable{"ALLFOLD_GPU_LINK", read_word<&Settings::gpu_link, GpuLink::host>},
    Variable{"ALLFOLD_GPU_LOGICAL", read_logical_gpus},
    Variable{"ALLFOLD_GPU_BLOCKS", read_gpu_blocks},
    Variable{"ALLFOLD_GPU_EARLY_START", read_switch<&Settings::gpu_early_start>},
    Variable{"ALLFOLD_GPU_GRAPH_ORDER", read_switch<&Settings::gpu_graph_order>},
    Variable{"ALLFOLD_FAILURE_GRACE", read_failure_grace},
    Variable{"ALLFOLD_SHRINK_MAJORITY", read_switch<&Settings::shrink_majority>},
    Variable{"ALLFOLD_SHRINK_CHECK_RETRY", read_switch<&Settings::shrink_check_retry>},
    Variable{"ALLFOLD_INTERFACE", read_text<&Settings::interface>},
    Variable{"ALLFOLD_GPU_DIRECT_RDMA", read_gpu_direct_rdma},
    Variable{"ALLFOLD_HOST_ID", read_text<&Settings::host_id>},
    Variable{"ALLFOLD_ADDRESS", read_text<&Settings::address>},
    Variable{"ALLFOLD_HEARTBEAT", read_seconds<&Settings::heartbeat>},
    Variable{"ALLFOLD_SECRET", [](const std::string&, Settings&) { return Complaint{}; }},
    Variable{"ALLFOLD_JOIN", [](const std::string&, Settings&) { return Complaint{}; }},
    Variable{"ALLFOLD_JOIN_PORT", check_count<1, 65'535>},
    Variable{"ALLFOLD_SIZE", check_count<1, 4096>},
    Variable{"ALLFOLD_RANK", check_count<0, 4095>},
    Variable{"ALLFOLD_LOCAL_RANK", check_count<0, 4095>},
    Variable{"ALLFOLD_ID", check_id},
};

/// Cluster owners set these for other libraries, so a bad value is only warned about.
constexpr std::array foreign_variables{
    Variable{"NCCL_SOCKET_IFNAME", read_text<&Settings::nccl_socket_ifname>},
    Variable{"GLOO_SOCKET_IFNAME", read_text<&Settings::gloo_socket_ifname>},
    Variable{"NCCL_SOCKET_FAMILY", read_family},
    Variable{"NCCL_IB_HCA", read_text<&Settings::nccl_ib_hca>},
    Variable{"NCCL_IB_DISABLE", read_ib_disable},
    Variable{"NCCL_NET_GDR_LEVEL", read_gdr_level},
    Variable{"UCX_NET_DEVICES", read_text<&Settings::ucx_net_devices>},
    Variable{"NCCL_P2P_DISABLE", read_p2p_disable},
};

constexpr std::size_t most_shown = 32;

struct ParsedEnvironment {
  Settings settings;
  std::vector<std::string> bad_values;
  std::vector<std::string> ignored;
};

void read_variable(std::string_view key, std::string_view value, ParsedEnvironment& parsed) {
  const auto* known = std::ranges::find(variables, key, &Variable::name);
  if (known == variables.end()) {
    std::array<std::string_view, variables.size()> names;
    std::ranges::transform(variables, names.begin(), &Variable::name);
    parsed.ignored.push_back(
        concat(key, " is not a setting and is ignored; did you mean ", nearest(key, names), "?"));
    return;
  }
  const std::string word = known->keeps_case ? std::string{trimmed(value)} : normalised(value);
  if (word.empty()) return;
  if (const Complaint complaint = known->read(word, parsed.settings)) {
    parsed.bad_values.push_back(concat(key, "=", value.substr(0, most_shown), " ", *complaint));
  }
}

void read_foreign_variable(const Variable& variable, ParsedEnvironment& parsed) {
  const char* value = std::getenv(variable.name.data());
  if (value == nullptr) return;
  // Docker's files of variables keep the quotes that a shell would remove.
  std::string unquoted = value;
  std::erase_if(unquoted, [](char letter) { return letter == '"' || letter == '\''; });
  const std::string word = normalised(unquoted);
  if (word.empty()) return;
  if (const Complaint complaint = variable.read(word, parsed.settings)) {
    parsed.ignored.push_back(concat(variable.name, "=", unquoted.substr(0, most_shown),
                                    " is ignored, as it ", *complaint));
  }
}

ParsedEnvironment read_environment() {
  ParsedEnvironment parsed;
  // These come first, so that Allfold's own replace what they set.
  for (const Variable& variable : foreign_variables) read_foreign_variable(variable, parsed);
  for (char** entry = environ; entry != nullptr && *entry != nullptr; ++entry) {
    const std::string_view text = *entry;
    const std::size_t equals = text.find('=');
    if (!text.starts_with("ALLFOLD_") || equals == text.npos) continue;
    read_variable(text.substr(0, equals), text.substr(equals + 1), parsed);
  }
  return parsed;
}

}  // namespace

std::optional<DeviceName> DeviceName::parse(std::string_view text) {
  const std::string word = normalised(text);
  if (word == "cpu") return DeviceName{false};
  if (word == "cuda") return DeviceName{true};
  constexpr std::string_view prefix = "cuda:";
  if (!word.starts_with(prefix)) return std::nullopt;
  const int index = parse_number<int>(word.substr(prefix.size())).value_or(-1);
  return index >= 0 ? std::optional{DeviceName{true, index}} : std::nullopt;
}

Settings read_settings() {
  const ParsedEnvironment parsed = read_environment();
  for (const std::string& line : parsed.ignored) log_once(LogLevel::warn, line);
  if (!parsed.bad_values.empty()) throw InvalidArgumentError(parsed.bad_values.front());
  return parsed.settings;
}

std::vector<std::string> settings_problems() {
  ParsedEnvironment parsed = read_environment();
  try {
    Tuning::load(parsed.settings.tuning_path);
  } catch (const InvalidArgumentError& error) {
    parsed.bad_values.emplace_back(error.what());
  }
  std::ranges::move(parsed.ignored, std::back_inserter(parsed.bad_values));
  return parsed.bad_values;
}

Seconds warning_delay() { return read_environment().settings.warn_after; }

std::vector<std::string> logical_gpus() {
  // Every allocation and copy on a GPU asks, so the usual answer skips the other variables.
  if (std::getenv("ALLFOLD_GPU_LOGICAL") == nullptr) return {};
  return read_environment().settings.logical_gpus;
}

void log_once(LogLevel level, const std::string& line) {
  if (level > read_environment().settings.log) return;
  auto& [mutex, printed] = per_process<Guarded<std::set<std::string>>>();
  const std::lock_guard lock(mutex);
  constexpr std::size_t most_remembered = 1024;
  if (printed.size() > most_remembered) printed.clear();
  if (printed.insert(line).second) std::fprintf(stderr, "allfold: %s\n", line.c_str());
}

}  // namespace allfold
