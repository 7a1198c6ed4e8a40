#pragma once

#include <vector>

#include "gpu/launch/order.hpp"

namespace allfold::gpu {

Order make_order(Rank& rank, const Call& call);

/// Puts a thread's calls, in issue order, on their streams. Those with partners in the same crew
/// return only once these have come.
void run_orders(std::vector<Order> orders);

}  // namespace allfold::gpu
