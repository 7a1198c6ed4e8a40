#include "allfold/narrow_float.hpp"

#include <cstring>

#include "allfold/error.hpp"
#include "numeric/float_mode.hpp"
#include "numeric/format.hpp"
#include "util/text.hpp"

namespace allfold {
namespace {

using numeric::Format;

/// Calls `convert(Format<type>{}, index)` for each index below `count`.
template <class Convert>
void convert_each(const char* function, DataType type, const void* from, const void* to,
                  std::size_t count, const Convert& convert) {
  if (count != 0 && (from == nullptr || to == nullptr)) {
    throw InvalidArgumentError(
        concat(function, ": ", from == nullptr ? "from" : "to", " is null, but count is ", count));
  }
  const auto loop = [&](auto format) {
    const numeric::DefaultFloatMode mode;
    for (std::size_t index = 0; index < count; ++index) convert(format, index);
  };
  switch (type) {
    case DataType::float8_e4m3: return loop(Format<DataType::float8_e4m3>{});
    case DataType::float8_e5m2: return loop(Format<DataType::float8_e5m2>{});
    case DataType::float16: return loop(Format<DataType::float16>{});
    case DataType::bfloat16: return loop(Format<DataType::bfloat16>{});
    default:
      throw InvalidArgumentError(
          concat(function, ": type is ", type, "; it must be a float8, float16 or bfloat16"));
  }
}

}  // namespace

void widen(const void* from, DataType type, float* to, std::size_t count) {
  convert_each("widen", type, from, to, count, [=]<class F>(F, std::size_t index) {
    typename F::Storage stored;
    std::memcpy(&stored, static_cast<const std::byte*>(from) + index * sizeof stored,
                sizeof stored);
    to[index] = F::widen(stored);
  });
}

void narrow(const float* from, void* to, DataType type, std::size_t count) {
  convert_each("narrow", type, from, to, count, [=]<class F>(F, std::size_t index) {
    const typename F::Storage stored = F::narrow(from[index]);
    std::memcpy(static_cast<std::byte*>(to) + index * sizeof stored, &stored, sizeof stored);
  });
}

}  // namespace allfold
