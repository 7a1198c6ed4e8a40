// The one symbol that the benchmark's library exports: to the worker program, and to Python,
// which alone can reach the Gloo in PyTorch.
#pragma once

#include "allfold/export.hpp"

namespace allfold::bench {

/// Answers a request in JSON or, if that is null, makes the call selected last.
/// Returns 1 when done, 0 for a call that Gloo lacks, and -1 after a failure.
using GlooCallback = int (*)(const char* request, const void* send, void* recv);

/// The worker's `main`. A rank that fails ends its process.
extern "C" ALLFOLD_API int allfold_bench_main(int argc, char** argv, GlooCallback gloo);

}  // namespace allfold::bench
