#include "support/internals.hpp"

namespace allfold::test {

using comm::CommunicatorState;

// An explicit instantiation may name private members, so the library needs no opening for tests.
std::shared_ptr<CommunicatorState> Communicator::*state_member();
std::unique_ptr<Backend> CommunicatorState::*backend_member();

template <auto StateMember, auto BackendMember>
struct PrivateAccess {
  friend std::shared_ptr<CommunicatorState> Communicator::*state_member() { return StateMember; }
  friend std::unique_ptr<Backend> CommunicatorState::*backend_member() { return BackendMember; }
};
template struct PrivateAccess<&Communicator::state_, &CommunicatorState::backend_>;

CommunicatorState& state_of(Communicator& comm) { return *(comm.*state_member()); }

std::unique_ptr<Backend>& backend_slot(CommunicatorState& state) { return state.*backend_member(); }

}  // namespace allfold::test
