// All of Allfold's C++ API. docs/cpp.md is its manual.
#pragma once

#include "allfold/accumulator.hpp"
#include "allfold/buffer.hpp"
#include "allfold/communicator.hpp"
#include "allfold/error.hpp"
#include "allfold/group.hpp"
#include "allfold/manager.hpp"
#include "allfold/memory.hpp"
#include "allfold/narrow_float.hpp"
#include "allfold/options.hpp"
#include "allfold/reduce_op.hpp"
#include "allfold/rms_norm.hpp"
#include "allfold/statistics.hpp"
#include "allfold/status.hpp"
#include "allfold/system.hpp"
#include "allfold/types.hpp"
#include "allfold/unique_id.hpp"
