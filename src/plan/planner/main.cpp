// Usage: allfold-plan COLLECTIVE TYPE OP COUNT ROOT RANK HOST...
//        allfold-plan COLLECTIVE TYPE OP COUNT ROOT gpus RANKS PLACEMENT [registered]
//
// Prints as JSON how a call runs on ranks with these host numbers, or on the GPUs of one host. It
// reads the ALLFOLD_* variables. `allfold plan` checks the arguments before it runs this.
#include <algorithm>
#include <cstdio>
#include <span>
#include <stdexcept>

#include "answers.hpp"
#include "util/text.hpp"

namespace allfold::planner {
namespace {

template <class Values>
auto named(const Values& values, std::string_view wanted, const char* what) {
  std::string valid;
  for (const auto value : values) {
    if (name(value) == wanted) return value;
    valid += concat(valid.empty() ? "" : ", ", value);
  }
  throw std::invalid_argument(concat("the ", what, " is ", wanted, ", but must be one of ", valid));
}

std::size_t number(std::string_view text) { return parse_number<std::size_t>(text).value(); }

std::string answer(std::span<char*> arguments) {
  std::vector<CallKind> kinds;
  for (const CollectiveRow& row : collective_table) {
    if (moves_data(row.kind) && !is_uneven(row.kind)) kinds.push_back(row.kind);
  }
  kinds.push_back(CallKind::barrier);
  constexpr std::size_t first_host = 6;
  if (arguments.size() < first_host + 2) throw std::invalid_argument("run this as allfold plan");
  const Call call{.kind = named(kinds, arguments[0], "collective"),
                  .type = named(all_data_types, arguments[1], "type"),
                  .op = named(all_ops, arguments[2], "operator"),
                  .root = static_cast<int>(number(arguments[4])),
                  .count = number(arguments[3])};
  if (!supports(call.type, call.op))
    throw std::invalid_argument(concat(call.type, " has no ", call.op));
  const Settings settings = read_settings();
  if (arguments[5] == std::string_view{"gpus"})
    return on_gpus(call, static_cast<int>(number(arguments[6])), arguments[7],
                   arguments.size() > first_host + 2, settings);
  std::vector<std::uint64_t> keys;
  for (const char* host : arguments.subspan(first_host)) keys.push_back(number(host));
  return across_hosts(call, plan::Hosts(keys), static_cast<int>(number(arguments[5])), settings);
}

}  // namespace
}  // namespace allfold::planner

int main(int count, char** arguments) {
  try {
    return std::puts(allfold::planner::answer(std::span(arguments, count).subspan(1)).c_str()) < 0
               ? 1
               : 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 2;
  }
}
