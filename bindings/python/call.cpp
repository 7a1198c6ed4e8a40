#include "call.hpp"

#include <cstdint>
#include <string>

#include "allfold/group.hpp"
#include "known_arrays.hpp"
#include "util/text.hpp"

namespace allfold::python {
namespace {

/// By the values of `allfold.Op`, which begin with NCCL's.
constexpr std::array ops{Op::sum, Op::prod,    Op::max,    Op::min,
                         Op::avg, Op::bit_and, Op::bit_or, Op::bit_xor};

/// An element's code is its DataType, plus this for a pair of them that is a complex number.
constexpr long complex_code = 256;

ReduceOp premul_sum(nb::handle scalar, bool is_address) {
  if (is_address) return ReduceOp::premul_sum_at(to_address(scalar));
  if (PyLong_Check(scalar.ptr())) return ReduceOp::premul_sum(nb::cast<std::int64_t>(scalar));
  return ReduceOp::premul_sum(nb::cast<double>(scalar));
}

}  // namespace

CommunicatorHandle::~CommunicatorHandle() {
  if (!comm) return;
  const nb::error_scope pending_exception;
  without_gil([this] { comm = Communicator{}; });
  if (PyErr_Occurred() != nullptr) PyErr_WriteUnraisable(nullptr);
}

Buffer ArgumentReader::read(nb::handle object, const char* name, bool writable) {
  if (const auto array = device_.is_cpu() ? read_known_array(object, writable) : std::nullopt) {
    return accept(array->data, array->bytes, array->element_code, object);
  }
  const auto view = nb::borrow<nb::tuple>(invoke_with(helpers().describe_buffer, object,
                                                      nb::str(name), nb::bool_(writable),
                                                      nb::int_(device_.index()), stream_argument_));
  if (!view[3].is_none()) follow(to_address(view[3]));
  // An object may claim any address and shape.
  std::uintptr_t address = 0;
  std::size_t bytes = 0;
  if (!nb::try_cast(view[0], address)) refuse(concat(name, "'s address"), view[0], "64 bits");
  if (!nb::try_cast(view[1], bytes))
    refuse(concat(name, "'s size"), view[1], "a number of bytes up to 128 TiB");
  return accept(reinterpret_cast<void*>(address), bytes, view[2], view[4]);
}

ArgumentReader::ElementType ArgumentReader::ElementType::of(nb::handle code) {
  const long number = PyLong_AsLong(code.ptr());
  return {static_cast<DataType>(number % complex_code), number >= complex_code};
}

void ArgumentReader::expect(nb::handle element_code) { element_ = ElementType::of(element_code); }

Buffer ArgumentReader::accept(void* data, std::size_t bytes, nb::handle element_code,
                              nb::handle owner) {
  const ElementType element = ElementType::of(element_code);
  if (element_ && element_->complex != element.complex) {
    const auto describe = [](ElementType of) {
      return concat(of.complex ? "complex " : "", of.type);
    };
    throw InvalidArgumentError(
        concat("recvbuf holds ", describe(element), ", but sendbuf holds ", describe(*element_)));
  }
  element_ = element;
  owners_.at(owner_count_++) = nb::borrow(owner);
  return {data, bytes / size_of(element.type), element.type};
}

Buffer ArgumentReader::real_buffer(nb::handle object, const char* name, bool writable) {
  element_.reset();
  const Buffer buffer = read(object, name, writable);
  if (is_complex())
    throw InvalidArgumentError(
        concat(name, " holds complex ", buffer.type, ", but this call takes only real numbers"));
  return buffer;
}

ReduceOp ArgumentReader::op(nb::handle object) {
  ReduceOp result;
  if (object.type().is(helpers().op_type) || PyLong_CheckExact(object.ptr())) {
    int overflow = 0;
    const long value = PyLong_AsLongAndOverflow(object.ptr(), &overflow);
    if (value < 0 || value >= std::ssize(ops)) refuse("op", object, "an allfold.Op");
    result = ops[value];
  } else {
    const auto scalar = nb::borrow<nb::tuple>(
        invoke_with(helpers().describe_op, object, nb::int_(static_cast<int>(element_->type))));
    const bool is_address = !scalar[1].is_none();
    result = premul_sum(scalar[0], is_address);
    owners_.at(owner_count_++) = scalar[1];
  }
  if (element_->complex && result.op() != Op::sum && result.op() != Op::avg) {
    refuse("op", object, "defined on complex numbers: only SUM and AVG are");
  }
  return result;
}

std::vector<std::size_t> CommunicatorCall::sizes(nb::handle sequence,
                                                 const std::string& name) const {
  constexpr const char* expected = "a sequence of non-negative integers, one for each rank";
  const Py_ssize_t length = PySequence_Size(sequence.ptr());
  PyErr_Clear();
  if (length != handle_.comm.size()) refuse(name, sequence, expected);
  std::vector<std::size_t> result;
  for (const nb::handle item : sequence) {
    std::int64_t size = -1;
    if (PyIndex_Check(item.ptr()) == 0 || !nb::try_cast(item, size) || size < 0) {
      refuse(name, sequence, expected);
    }
    result.push_back(static_cast<std::size_t>(size) * (is_complex() ? 2 : 1));
  }
  return result;
}

PieceLists CommunicatorCall::pieces(nb::handle counts, nb::handle offsets,
                                    const char* prefix) const {
  PieceLists lists{sizes(counts, concat(prefix, "counts")), {}};
  if (!offsets.is_none()) lists.offsets = sizes(offsets, concat(prefix, "offsets"));
  return lists;
}

std::vector<int> CommunicatorCall::parts(nb::handle counts) const {
  constexpr const char* expected = "a sequence of integers from 0 to 4096, one for each rank";
  const int ranks = handle_.comm.size();
  if (PySequence_Check(counts.ptr()) == 0 || PySequence_Size(counts.ptr()) != ranks) {
    PyErr_Clear();
    refuse("parts", counts, expected);
  }
  std::vector<int> result(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    const nb::object item = nb::steal(PySequence_GetItem(counts.ptr(), rank));
    if (!item) throw nb::python_error();
    const bool is_whole = PyLong_CheckExact(item.ptr()) || PyIndex_Check(item.ptr()) != 0;
    if (!is_whole || !nb::try_cast(item, result[rank])) refuse("parts", counts, expected);
  }
  return result;
}

void ArgumentReader::check_even_pieces(ConstBuffer send, std::size_t ranks) const {
  if (element_->complex && send.count / 2 % ranks != 0) {
    throw InvalidArgumentError(concat("sendbuf has ", send.count / 2, " complex elements, which ",
                                      ranks, " ranks cannot share evenly"));
  }
}

void ArgumentReader::follow(Stream stream) {
  if (stream_ && *stream_ != stream) {
    throw InvalidArgumentError(
        "stream is None, but the buffers have different current streams: name one");
  }
  stream_ = stream;
}

Stream ArgumentReader::stream() const {
  if (device_.is_cpu()) return {};
  if (stream_) return *stream_;
  return to_address(
      invoke_with(helpers().choose_stream, stream_argument_, nb::int_(device_.index())));
}

void CommunicatorCall::hold_if_queued() {
  if (group_depth() == 0) return;
  hold_for_group(nb::find(handle_));
  for (const nb::object& owner : owners()) hold_for_group(owner);
}

void bind_calls(nb::module_& module) {
  module.attr("COMPLEX") = complex_code;

  nb::list names;
  for (const DataType type : all_data_types) names.append(std::string{name(type)}.c_str());
  module.attr("TYPE_NAMES") = names;
}

}  // namespace allfold::python
