#pragma once

namespace allfold::nccl {

/// `ncclTeam_t` of NCCL's device API: `size` ranks that are `stride` apart, and the caller's place.
struct Team {
  int size;
  int rank;
  int stride;
};

}  // namespace allfold::nccl
