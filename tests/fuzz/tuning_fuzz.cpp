// A tuning file is refused with a message, or read; and what is read can be written and read again.
#include <cstdint>
#include <cstdlib>
#include <string>

#include "allfold/error.hpp"
#include "core/tuning.hpp"

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using allfold::Medium;
  using allfold::Tuning;
  // Only this section takes every threshold.
  const std::string start = "format = 1\n[cuda]\n";
  const std::string text(data, data + size);
  for (const std::string& prefix : {std::string{}, start, start + "ll_up_to ="}) {
    allfold::Thresholds read;
    try {
      read = Tuning::parse(prefix + text).select(Medium::cuda, 2);
    } catch (const allfold::InvalidArgumentError&) {
      continue;
    }
    std::string written = start;
    for (const std::string& line : read.to_strings()) written += line + "\n";
    if (Tuning::parse(written).select(Medium::cuda, 2).to_strings() != read.to_strings())
      std::abort();
  }
  return 0;
}
