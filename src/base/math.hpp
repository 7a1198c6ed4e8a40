#pragma once

#include <cstddef>

namespace allfold {

constexpr std::size_t divide_up(std::size_t value, std::size_t step) {
  return (value + step - 1) / step;
}

constexpr std::size_t round_up(std::size_t value, std::size_t step) {
  return divide_up(value, step) * step;
}

constexpr std::size_t round_down(std::size_t value, std::size_t step) {
  return value / step * step;
}

}  // namespace allfold
