// A peer's library, loaded at run time so that building needs none of its files.
#pragma once

#include <dlfcn.h>

#include <exception>
#include <string>
#include <vector>

#include "bench/settings.hpp"
#include "util/text.hpp"

namespace allfold::bench {

/// It is never unloaded: peers leave threads and exit handlers behind.
class SharedObject {
 public:
  /// Loads `path` or, if that is empty, the first of `usual_names` that is there.
  SharedObject(const std::string& path, const std::vector<std::string>& usual_names, int scope) {
    for (const std::string& file : path.empty() ? usual_names : std::vector{path}) {
      handle_ = dlopen(file.c_str(), RTLD_LAZY | scope);
      if (handle_ != nullptr) return;
    }
    throw Refusal(concat("--against: ", dlerror()));
  }

  /// Null if there is none.
  [[nodiscard]] void* find(const std::string& symbol) const {
    return dlsym(handle_, symbol.c_str());
  }

 private:
  void* handle_ = nullptr;
};

/// A function that returns 0 for success, as all of MPI's and NCCL's do.
template <class... Parameters>
class LoadedFunction {
  using Address = int (*)(Parameters...);

 public:
  LoadedFunction(const SharedObject& library, const char* symbol)
      : symbol_(symbol), address_(reinterpret_cast<Address>(library.find(symbol))) {}

  explicit operator bool() const { return address_ != nullptr; }

  /// The file that it came from.
  [[nodiscard]] std::string file() const {
    Dl_info info{};
    return dladdr(reinterpret_cast<void*>(address_), &info) != 0 ? info.dli_fname : "";
  }

  void operator()(Parameters... arguments) const {
    if (address_ == nullptr) throw Refusal(concat("--against: the library lacks ", symbol_));
    if (const int status = address_(arguments...); status != 0)
      throw std::runtime_error(concat(symbol_, " failed with code ", status));
  }

  /// For teardown. After a failure it does nothing: the call could wait for ranks that never come.
  void clean_up(Parameters... arguments) const noexcept {
    if (address_ != nullptr && std::uncaught_exceptions() == 0) address_(arguments...);
  }

 private:
  const char* symbol_;
  Address address_;
};

}  // namespace allfold::bench
