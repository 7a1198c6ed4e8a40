// The kernels of `torch.ops.allfold`. allfold/torch/_operators.py defines their schemas, so that
// those exist before this is compiled.
#pragma once

#include <functional>
#include <string>

#include "backend.hpp"

namespace allfold::pytorch {

/// Gives Allfold's back end of a named group for a type of device, or throws why there is none.
using BackendSearch =
    std::function<c10::intrusive_ptr<AllfoldBackend>(const std::string&, const std::string&)>;

/// Call it once. `search` serves where PyTorch's registry does not lead straight to the back end.
void register_operators(BackendSearch search);

}  // namespace allfold::pytorch
