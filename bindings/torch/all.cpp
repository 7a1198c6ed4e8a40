// The whole module as one translation unit, since PyTorch's headers take most of its build time.
// NOLINTBEGIN(bugprone-suspicious-include)
#include "backend.cpp"
#include "background.cpp"
#include "collectives.cpp"
#include "gpu.cpp"
#include "gpu_work.cpp"
#include "module.cpp"
#include "post.cpp"
#include "sparse.cpp"
#include "staging.cpp"
#include "work.cpp"
// NOLINTEND(bugprone-suspicious-include)
