// Turns calls for one GPU, all in one graph capture or in none, into launches.
#pragma once

#include <span>
#include <vector>

#include "cuda/launcher.hpp"
#include "cuda/order.hpp"

namespace allfold::cuda {

/// `orders` are in each rank's issue order. `pairs` lists sends, each followed by the receive that
/// it is known to match.
void enqueue(std::span<const Order> orders, std::span<const Order> pairs,
             std::vector<Sequence*> sequences);

}  // namespace allfold::cuda
