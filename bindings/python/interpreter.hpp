// Leaving the interpreter to wait, and calling back into it.
#pragma once

#include <nanobind/nanobind.h>
#include <unistd.h>

#include <array>
#include <cstddef>
#include <string>
#include <utility>

#include "allfold/error.hpp"

namespace allfold::python {

namespace nb = nanobind;

/// Releases the GIL for its lifetime, during which Ctrl-C ends the library's waits.
class WithoutGil {
 public:
  WithoutGil();
  ~WithoutGil();
  WithoutGil(const WithoutGil&) = delete;
  WithoutGil& operator=(const WithoutGil&) = delete;

 private:
  PyThreadState* state_;
};

template <class Work>
decltype(auto) without_gil(Work&& work) {
  const WithoutGil released;
  return std::forward<Work>(work)();
}

/// A daemon thread that wants the GIL while Python exits is ended by `pthread_exit`, and unwinding
/// C++ frames that way aborts the process. So the thread stays here until the process is gone.
template <class Function>
auto park_if_python_exits(Function function) {
  try {
    return function();
  } catch (...) {
    for (;;) pause();
  }
}

/// Whether this thread runs a signal handler from inside one of the library's waits.
bool in_signal_handler();

/// What the package supplies when it is imported. None of it is ever released.
struct PackageHelpers {
  nb::handle op_type;
  nb::handle make_error;
  nb::handle describe_buffer;
  nb::handle describe_op;
  nb::handle choose_stream;
  nb::handle show;
};
const PackageHelpers& helpers();

/// Calls `function`. Unlike nanobind's call, it is safe on a daemon thread while Python exits.
nb::object invoke(nb::handle function, PyObject* const* arguments, std::size_t count);

template <class... Arguments>
nb::object invoke_with(nb::handle function, const Arguments&... arguments) {
  const std::array<PyObject*, sizeof...(Arguments)> pointers{arguments.ptr()...};
  return invoke(function, pointers.data(), pointers.size());
}

/// Throws InvalidArgumentError with "`name` is `value`, which is not `expected`".
[[noreturn]] void refuse(const std::string& name, nb::handle value, const char* expected);

/// A message may quote an environment variable, which can hold any bytes.
nb::object to_text(const std::string& message);

nb::object to_exception(const Error& error);

/// `value` as an `int`, if it is a Python or NumPy integer that fits; else refused by `name`.
int to_int(nb::handle value, const char* name);

inline void* to_address(nb::handle value) { return PyLong_AsVoidPtr(value.ptr()); }

void bind_interpreter(nb::module_& module);
void bind_known_arrays(nb::module_& module);
void bind_accumulator(nb::module_& module);
void bind_calls(nb::module_& module);
void bind_communicator(nb::module_& module);
void bind_groups(nb::module_& module);
void bind_manager(nb::module_& module);
void bind_memory(nb::module_& module);
void bind_status(nb::module_& module);

}  // namespace allfold::python
