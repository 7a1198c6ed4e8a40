#include "known_arrays.hpp"

namespace allfold::python {
namespace {

// The package fills these as it meets arrays, so neither framework is imported early or linked.
nb::handle numpy_types;
nb::handle torch_types;
nb::handle codes_by_dtype;

struct AttributeNames {
  nb::handle dtype = PyUnicode_InternFromString("dtype");
  nb::handle base = PyUnicode_InternFromString("_base");
  nb::handle is_cpu = PyUnicode_InternFromString("is_cpu");
  nb::handle is_contiguous = PyUnicode_InternFromString("is_contiguous");
  nb::handle is_neg = PyUnicode_InternFromString("is_neg");
  nb::handle data_ptr = PyUnicode_InternFromString("data_ptr");
  nb::handle nbytes = PyUnicode_InternFromString("nbytes");
};

const AttributeNames& names() {
  static const AttributeNames interned;
  return interned;
}

/// Null if it raised.
nb::object ask(nb::handle object, nb::handle method) {
  PyObject* const self = object.ptr();
  return nb::steal(park_if_python_exits(
      [&] { return PyObject_VectorcallMethod(method.ptr(), &self, 1, nullptr); }));
}

std::optional<HostArray> read_numpy(nb::handle array, bool writable, nb::handle code) {
  // Asking for no format lets ml_dtypes' types through.
  Py_buffer view;
  const int flags = PyBUF_C_CONTIGUOUS | (writable ? PyBUF_WRITABLE : 0);
  if (PyObject_GetBuffer(array.ptr(), &view, flags) != 0) return std::nullopt;
  const HostArray found{view.buf, static_cast<std::size_t>(view.len), code};
  PyBuffer_Release(&view);
  return found;
}

/// torch frees the GIL in `is_neg`, and aborts if Python exits meanwhile, so it is asked only of
/// what could be negated: a view, or the imaginary part of a single number.
bool may_be_negated(nb::handle tensor, std::size_t bytes) {
  if (bytes > sizeof(double) && nb::getattr(tensor, names().base).is_none()) return false;
  return !ask(tensor, names().is_neg).is(Py_False);
}

std::optional<HostArray> read_torch(nb::handle tensor, nb::handle code) {
  if (!nb::getattr(tensor, names().is_cpu).is(Py_True)) return std::nullopt;
  if (!ask(tensor, names().is_contiguous).is(Py_True)) return std::nullopt;
  const nb::object address = ask(tensor, names().data_ptr);
  if (!address.is_valid()) return std::nullopt;
  const auto bytes = nb::cast<std::size_t>(nb::getattr(tensor, names().nbytes));
  if (may_be_negated(tensor, bytes)) return std::nullopt;
  return HostArray{to_address(address), bytes, code};
}

}  // namespace

std::optional<HostArray> read_known_array(nb::handle object, bool writable) {
  const bool is_numpy = PySet_Contains(numpy_types.ptr(), object.type().ptr()) == 1;
  if (!is_numpy && PySet_Contains(torch_types.ptr(), object.type().ptr()) != 1) return std::nullopt;
  PyObject* code = PyDict_GetItem(codes_by_dtype.ptr(), nb::getattr(object, names().dtype).ptr());
  if (code == nullptr) return std::nullopt;
  const auto found = is_numpy ? read_numpy(object, writable, code) : read_torch(object, code);
  if (!found && PyErr_Occurred() != nullptr) {
    if (PyErr_ExceptionMatches(PyExc_Exception) == 0) throw nb::python_error();
    PyErr_Clear();
  }
  return found;
}

void bind_known_arrays(nb::module_& module) {
  module.attr("numpy_types") = numpy_types = nb::set{}.release();
  module.attr("torch_types") = torch_types = nb::set{}.release();
  module.attr("codes_by_dtype") = codes_by_dtype = nb::dict{}.release();
}

}  // namespace allfold::python
