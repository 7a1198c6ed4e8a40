// The parts of the module that allfold/torch uses to follow futures, memory and the end of Python.
#pragma once

#include <c10/util/intrusive_ptr.h>
#include <pybind11/pybind11.h>

PYBIND11_DECLARE_HOLDER_TYPE(T, c10::intrusive_ptr<T>, true)

namespace allfold::pytorch {

void bind_hooks(pybind11::module_& module);

}  // namespace allfold::pytorch
