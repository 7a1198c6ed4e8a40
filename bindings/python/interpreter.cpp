#include "interpreter.hpp"

#include <nanobind/stl/vector.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <exception>
#include <new>

#include "allfold/system.hpp"

namespace allfold::python {
namespace {

/// A signal handler raised, and its exception is set on this thread.
struct Interrupted : std::exception {};

PackageHelpers installed_helpers;

/// This thread's state while it has given up the GIL in a call of ours.
thread_local PyThreadState* released_state = nullptr;
thread_local int running_handlers = 0;
thread_local bool can_throw = false;

void take_gil(PyThreadState* state) {
  park_if_python_exits([state] { PyEval_RestoreThread(state); });
}

void run_signal_handlers() {
  const bool main_thread = syscall(SYS_gettid) == getpid();
  if (released_state == nullptr || !main_thread) return;
  take_gil(std::exchange(released_state, nullptr));
  ++running_handlers;
  const bool raised = PyErr_Occurred() != nullptr || PyErr_CheckSignals() != 0;
  --running_handlers;
  released_state = PyEval_SaveThread();
  if (raised) throw Interrupted{};
}

void set_error(const Error& error) {
  if (PyErr_Occurred() != nullptr) return;
  try {
    const nb::object exception = to_exception(error);
    PyErr_SetObject(exception.type().ptr(), exception.ptr());
  } catch (nb::python_error& interruption) {
    interruption.restore();
  } catch (const std::bad_alloc&) {
    PyErr_NoMemory();
  }
}

void translate(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Interrupted&) {
    return;
  } catch (const Error& error) {
    set_error(error);
  } catch (const std::bad_alloc&) {
    set_error(ResourceError("out of memory"));
  }
}

}  // namespace

WithoutGil::WithoutGil() : state_(PyEval_SaveThread()) {
  released_state = state_;
  // Left to a thread's first exception, allocating its record of them aborts if memory is out.
  if (!std::exchange(can_throw, true)) static_cast<void>(std::current_exception());
}

WithoutGil::~WithoutGil() {
  released_state = nullptr;
  take_gil(state_);
}

bool in_signal_handler() { return running_handlers > 0; }

const PackageHelpers& helpers() { return installed_helpers; }

nb::object invoke(nb::handle function, PyObject* const* arguments, std::size_t count) {
  PyObject* result = park_if_python_exits(
      [&] { return PyObject_Vectorcall(function.ptr(), arguments, count, nullptr); });
  if (result == nullptr) throw nb::python_error();
  return nb::steal(result);
}

void refuse(const std::string& name, nb::handle value, const char* expected) {
  const nb::str shown{invoke_with(helpers().show, value)};
  throw InvalidArgumentError(name + " is " + shown.c_str() + ", which is not " + expected);
}

nb::object to_text(const std::string& message) {
  return nb::steal(PyUnicode_DecodeUTF8(message.data(), std::ssize(message), "backslashreplace"));
}

nb::object to_exception(const Error& error) {
  return invoke_with(helpers().make_error, nb::int_(static_cast<int>(error.kind())),
                     to_text(error.what()), nb::cast(error.ranks()), nb::int_(error.call()));
}

int to_int(nb::handle value, const char* name) {
  int number = 0;
  if (PyIndex_Check(value.ptr()) == 0 || !nb::try_cast(value, number)) {
    refuse(name, value, "a 32-bit integer");
  }
  return number;
}

void bind_interpreter(nb::module_& module) {
  nb::register_exception_translator(translate);
  set_interrupt_check(run_signal_handlers);
  module.def("set_helpers", [](nb::handle op_type, nb::handle make_error,
                               nb::handle describe_buffer, nb::handle describe_op,
                               nb::handle choose_stream, nb::handle show) {
    installed_helpers = {op_type.inc_ref(),     make_error.inc_ref(),    describe_buffer.inc_ref(),
                         describe_op.inc_ref(), choose_stream.inc_ref(), show.inc_ref()};
  });
}

}  // namespace allfold::python
