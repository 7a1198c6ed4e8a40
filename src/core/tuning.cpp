#include "core/tuning.hpp"

#include <algorithm>
#include <array>
#include <cerrno>
#include <cmath>
#include <cstdio>
#include <memory>
#include <optional>
#include <span>
#include <system_error>

#include "allfold/error.hpp"
#include "util/standard_descriptors.hpp"
#include "util/text.hpp"

namespace allfold {
namespace {

using Text = std::string_view;

constexpr int newest_tuning_format = 1;
constexpr std::size_t longest_tuning_file = 1 << 20;

constexpr std::array<Text, 5> medium_names{"cpu", "cuda", "hosts", "cpu_hosts", "cuda_hosts"};
constexpr std::array<Text, 8> threshold_names{"one_shot_up_to",
                                              "ll_up_to",
                                              "direct_from",
                                              "two_shot_up_to",
                                              "multimem_one_shot_up_to",
                                              "multimem_two_shot_up_to",
                                              "ll128_up_to",
                                              "lend_from"};
constexpr std::array threshold_fields{&Thresholds::one_shot_up_to,
                                      &Thresholds::ll_up_to,
                                      &Thresholds::direct_from,
                                      &Thresholds::two_shot_up_to,
                                      &Thresholds::multimem_one_shot_up_to,
                                      &Thresholds::multimem_two_shot_up_to,
                                      &Thresholds::ll128_up_to,
                                      &Thresholds::lend_from};

/// Each medium has the first few.
constexpr std::array<std::size_t, medium_names.size()> threshold_counts{3, threshold_names.size(),
                                                                        1, 1, 1};

std::string with_replaced(Text text, Text old_part, Text new_part) {
  std::string result;
  for (std::size_t at = 0; (at = text.find(old_part)) != Text::npos;) {
    result.append(text.substr(0, at)).append(new_part);
    text.remove_prefix(at + old_part.size());
  }
  return result.append(text);
}

/// The runs of characters that are not among `separators`.
std::vector<Text> words_of(Text text, Text separators) {
  std::vector<Text> words;
  for (std::size_t at = 0; (at = text.find_first_not_of(separators, at)) != Text::npos;) {
    words.push_back(text.substr(at, text.find_first_of(separators, at) - at));
    at += words.back().size();
  }
  return words;
}

/// Safe to print, whatever the file holds.
std::string quoted_part(Text text) {
  std::string shown{text.substr(0, 40)};
  std::ranges::replace_if(
      shown, [](unsigned char letter) { return letter < ' ' || letter > '~'; }, '?');
  return concat("\"", shown, "\"");
}

[[noreturn]] void refuse_word(Text word, const std::string& what, std::span<const Text> valid) {
  throw InvalidArgumentError(concat(quoted_part(word), " is no ", what, "; did you mean ",
                                    nearest(word.substr(0, 40), valid), "?"));
}

/// Such as "4096", "64k", "64 kib" or "1.5m".
std::optional<std::uint64_t> parse_bytes(Text text) {
  const Text digits = text.substr(0, text.find_first_not_of("0123456789."));
  Text unit = trimmed(text.substr(digits.size()));
  double scale = 1;
  if (const std::size_t power = unit.empty() ? Text::npos : Text{"kmgt"}.find(unit[0]);
      power != Text::npos) {
    scale = std::ldexp(1024.0, 10 * static_cast<int>(power));
    unit.remove_prefix(unit.substr(1).starts_with('i') ? 2 : 1);
  }
  const std::optional<double> number = parse_number<double>(digits);
  const bool is_unit = unit.empty() || unit == "b" || unit == "byte" || unit == "bytes";
  // "1.000" may be meant as a thousand.
  if (!number || !is_unit || (scale == 1 && digits.find('.') != Text::npos)) return std::nullopt;
  return static_cast<std::uint64_t>(std::min<double>(*number * scale, Threshold::unlimited));
}

Threshold parse_threshold(Text key, Text value) {
  if (value == "default") return {};
  const bool is_upper_limit = key.ends_with("up_to");
  if (value == "always") return Threshold{is_upper_limit ? Threshold::unlimited : 0};
  if (value == "never") return Threshold{is_upper_limit ? 0 : Threshold::unlimited};
  if (const auto bytes = parse_bytes(value)) return Threshold{*bytes};
  throw InvalidArgumentError(concat(key, " is ", quoted_part(value),
                                    ", not a size such as 4096 or 64K, never, always or default"));
}

std::string format_threshold(Text key, Threshold threshold) {
  if (!threshold.is_set()) return concat(key, " = default");
  const std::uint64_t bytes = threshold.value_or(0);
  if (bytes >= Threshold::unlimited)
    return concat(key, key.ends_with("up_to") ? " = always" : " = never");
  if (bytes == 0 || bytes % 1024 != 0) return concat(key, " = ", bytes, " B");
  return concat(key, " = ", bytes / 1024, " KiB");
}

std::string read_tuning_file(const std::string& path) {
  const StandardDescriptorGuard guard;
  const auto close = [](std::FILE* file) { std::fclose(file); };
  const std::unique_ptr<std::FILE, decltype(close)> file(std::fopen(path.c_str(), "re"));
  std::string text;
  std::array<char, 4096> block{};
  while (file && text.size() <= longest_tuning_file) {
    const std::size_t bytes = std::fread(block.data(), 1, block.size(), file.get());
    text.append(block.data(), bytes);
    if (bytes < block.size()) break;
  }
  if (!file || std::ferror(file.get()) != 0)
    throw InvalidArgumentError("cannot be read: " + std::generic_category().message(errno));
  if (text.size() > longest_tuning_file)
    throw InvalidArgumentError(concat("is longer than ", format_bytes(longest_tuning_file)));
  return text;
}

}  // namespace

class Tuning::Parser {
 public:
  /// `line` is normalised, has no comment and is not empty.
  void read(Text line) {
    if (line.starts_with('[') && line.ends_with(']'))
      return read_heading(line.substr(1, line.size() - 2));
    const std::size_t sign = line.find_first_of("=:");
    if (sign == Text::npos) {
      throw InvalidArgumentError(
          concat(quoted_part(line), " is neither a [section] nor name = value"));
    }
    std::string key;
    for (const Text word : words_of(line.substr(0, sign), " \t_-"))
      key += concat(key.empty() ? "" : "_", word);
    Text value = trimmed(line.substr(sign + 1));
    if (value.size() >= 2 && value.front() == value.back() &&
        (value.front() == '"' || value.front() == '\'')) {
      value = trimmed(value.substr(1, value.size() - 2));
    }
    key == "format" ? read_format(value) : read_threshold(key, value);
  }

  Tuning result;

 private:
  void read_format(Text value) {
    const int format = parse_number<int>(value).value_or(0);
    if (format < 1 || format > newest_tuning_format) {
      throw InvalidArgumentError(concat("format is ", quoted_part(value),
                                        ", but this Allfold reads format ", newest_tuning_format));
    }
    has_format_ = true;
  }

  void read_heading(Text heading) {
    if (!has_format_) {
      throw InvalidArgumentError(
          concat("the line format = ", newest_tuning_format, " must come before any section"));
    }
    std::vector<Text> words = words_of(heading, " \t,");
    std::string joined;
    if (words.size() >= 2 && words[1] == "hosts") {
      words[1] = joined = concat(words[0], "_hosts");
      words.erase(words.begin());
    }
    if (words.size() == 3 && (words[2] == "ranks" || words[2] == "rank")) words.pop_back();
    ranks_ = words.size() == 2 ? parse_number<int>(words[1]).value_or(0) : 0;
    if (words.size() != 1 && ranks_ < 1) {
      throw InvalidArgumentError(
          concat(quoted_part(heading), " is no section such as [cpu] or [cpu, 4 ranks]"));
    }
    const auto* found = std::ranges::find(medium_names, with_replaced(words[0], "-", "_"));
    if (words[0].starts_with("gpu") && words[0].ends_with("hosts"))
      refuse_word(words[0], "section", std::array<Text, 1>{"cuda_hosts"});
    if (words[0] == "gpu") refuse_word(words[0], "section", std::array<Text, 1>{"cuda"});
    if (found == medium_names.end()) refuse_word(words[0], "section", medium_names);
    medium_ = static_cast<Medium>(found - medium_names.begin());
  }

  void read_threshold(Text key, Text value) {
    if (!medium_) {
      throw InvalidArgumentError(
          concat(quoted_part(key), " must come after a section, such as [cpu]"));
    }
    const auto medium = static_cast<int>(*medium_);
    const auto valid = std::span{threshold_names}.first(threshold_counts[medium]);
    const auto found = std::ranges::find(valid, key);
    if (found == valid.end())
      refuse_word(key, concat("threshold of ", medium_names[medium]), valid);
    result.rules_.push_back(
        {*medium_, ranks_, threshold_fields[found - valid.begin()], parse_threshold(key, value)});
  }

  bool has_format_ = false;
  std::optional<Medium> medium_;
  int ranks_ = 0;
};

std::vector<std::string> Thresholds::to_strings() const {
  std::vector<std::string> lines(threshold_names.size());
  for (std::size_t i = 0; i < lines.size(); ++i)
    lines[i] = format_threshold(threshold_names[i], this->*threshold_fields[i]);
  return lines;
}

Tuning Tuning::parse(std::string_view text) {
  if (text.find('\0') != Text::npos)
    throw InvalidArgumentError("is not UTF-8 text; if it is UTF-16, save it as UTF-8");
  // A byte-order mark may be anywhere, since files can be joined.
  std::string plain = with_replaced(text, "\xEF\xBB\xBF", "");
  plain = with_replaced(plain, "\xC2\xA0", " ");
  plain = with_replaced(plain, "\r\n", "\n");
  Parser parser;
  int number = 1;
  for (std::size_t at = 0; at < plain.size(); ++number) {
    const Text whole = Text{plain}.substr(at, plain.find_first_of("\r\n", at) - at);
    at += whole.size() + 1;
    const std::string line = normalised(whole.substr(0, whole.find_first_of("#;")));
    try {
      if (!line.empty()) parser.read(line);
    } catch (const InvalidArgumentError& error) {
      throw InvalidArgumentError(concat("line ", number, ": ", error.what()));
    }
  }
  return std::move(parser.result);
}

Tuning Tuning::load(const std::string& path) {
  try {
    return path.empty() ? Tuning{} : parse(read_tuning_file(path));
  } catch (const InvalidArgumentError& error) {
    throw InvalidArgumentError(concat("ALLFOLD_TUNING=", path, " ", error.what()));
  }
}

Thresholds Tuning::select(Medium medium, int ranks) const {
  const bool refines_hosts = medium == Medium::cpu_hosts || medium == Medium::cuda_hosts;
  Thresholds thresholds = refines_hosts ? select(Medium::hosts, ranks) : Thresholds{};
  for (const int wanted : {0, ranks}) {
    for (const TuningRule& rule : rules_) {
      if (rule.medium == medium && rule.ranks == wanted) thresholds.*rule.field = rule.value;
    }
  }
  return thresholds;
}

}  // namespace allfold
