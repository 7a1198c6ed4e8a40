// The quick way to read a NumPy array or a torch tensor on the CPU.
#pragma once

#include <cstddef>
#include <optional>

#include "interpreter.hpp"

namespace allfold::python {

struct HostArray {
  void* data;
  std::size_t bytes;
  nb::handle element_code;
};

/// Succeeds if the package has accepted this class and dtype before, and all is well with this
/// object. Whatever is new, unusual or wrong is left to the package, which can explain it.
std::optional<HostArray> read_known_array(nb::handle object, bool writable);

}  // namespace allfold::python
