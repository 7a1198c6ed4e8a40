#pragma once

#include <vector>

#include "cuda/order.hpp"

namespace allfold::cuda {

Order make_order(Rank& rank, const Call& call);

/// Puts a thread's calls, in issue order, on their streams. Those with partners in the same crew
/// return only once these have come.
void run_orders(std::vector<Order> orders);

}  // namespace allfold::cuda
