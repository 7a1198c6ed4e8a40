#include "transport/ucx_library.hpp"

#include <dlfcn.h>
#include <unistd.h>

#include <cstdlib>
#include <filesystem>
#include <vector>

#include "allfold/error.hpp"
#include "util/text.hpp"

namespace allfold::transport {
namespace {

constexpr const char* ucx_file = "libucp.so.0";

std::vector<std::filesystem::path> folders_of_packages() {
  std::vector<std::filesystem::path> folders;
  if (const char* prefix = secure_getenv("CONDA_PREFIX"); prefix != nullptr && *prefix != '\0')
    folders.emplace_back(concat(prefix, "/lib"));
  // In a wheel, this code is in site-packages/allfold/lib.
  const std::filesystem::path own = file_of(reinterpret_cast<const void*>(&folders_of_packages));
  folders.push_back(own.parent_path() / "../../libucx/lib");
  return folders;
}

}  // namespace

void* open_ucx_library() {
  constexpr int flags = RTLD_NOW | RTLD_NODELETE;
  if (void* library = dlopen(ucx_file, flags)) return library;
  std::string reasons = dlerror();
  for (const auto& folder : folders_of_packages()) {
    const std::filesystem::path file = folder / ucx_file;
    if (access(file.c_str(), F_OK) != 0) continue;
    if (void* library = dlopen(file.c_str(), flags)) return library;
    reasons += concat("; ", dlerror());
  }
  throw ResourceError(concat("ranks on several hosts need UCX (", reasons, "): ", how_to_get_ucx));
}

std::string file_of(const void* code) {
  Dl_info info{};
  dladdr(code, &info);
  return std::filesystem::path(info.dli_fname).lexically_normal();
}

}  // namespace allfold::transport
