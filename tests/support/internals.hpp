// Reaches the state and the back end behind a public Communicator.
#pragma once

#include "allfold/communicator.hpp"
#include "comm/state.hpp"

namespace allfold::test {

comm::CommunicatorState& state_of(Communicator& comm);
std::unique_ptr<Backend>& backend_slot(comm::CommunicatorState& state);

}  // namespace allfold::test
