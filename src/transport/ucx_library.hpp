// Where UCX's library is looked for.
#pragma once

#include <string>

namespace allfold::transport {

/// It ends each message about a UCX that is missing or too old.
inline constexpr const char* how_to_get_ucx =
    "install libucx0 (Debian, Ubuntu), ucx (conda-forge) or libucx-cu13 (PyPI), version 1.12 or "
    "later";

/// The dynamic loader's own choice, else that of the active conda environment, else PyPI's package
/// beside Allfold's. The first comes first since it may be loaded already, and PyPI's last since it
/// has no RDMA. Throws ResourceError.
void* open_ucx_library();

/// The file that `code` was loaded from.
std::string file_of(const void* code);

}  // namespace allfold::transport
