// From the Python objects of one call to the arguments of the C++ API.
#pragma once

#include <array>
#include <cstddef>
#include <optional>
#include <span>
#include <vector>

#include "allfold/communicator.hpp"
#include "interpreter.hpp"

namespace allfold::python {

/// The object behind `allfold.Communicator`. Dropping it can wait, so that frees the GIL.
struct CommunicatorHandle {
  explicit CommunicatorHandle(Communicator joined) : comm(std::move(joined)) {}
  CommunicatorHandle(CommunicatorHandle&&) = default;
  ~CommunicatorHandle();

  Communicator comm;
};

/// Counts and offsets of uneven pieces, in the library's elements.
struct PieceLists {
  std::vector<std::size_t> counts;
  std::vector<std::size_t> offsets;

  operator Pieces() const { return {counts, offsets}; }
};

/// The buffers, operator and stream of a call on one device. Read the buffers first: the others
/// depend on them.
class ArgumentReader {
 public:
  ArgumentReader(Device device, nb::handle stream) : device_(device), stream_argument_(stream) {}

  ConstBuffer input(nb::handle object, const char* name = "sendbuf") {
    return read(object, name, false);
  }
  Buffer output(nb::handle object) { return read(object, "recvbuf", true); }
  /// For a call whose buffers differ in type, and hold no complex numbers.
  Buffer real_buffer(nb::handle object, const char* name, bool writable);
  /// Stands in for reading an input whose elements have this code.
  void expect(nb::handle element_code);
  /// It is for the type of the buffer that was read last.
  ReduceOp op(nb::handle object);
  [[nodiscard]] Stream stream() const;
  /// Refuses to cut a complex number in two, which the library would not notice.
  void check_even_pieces(ConstBuffer send, std::size_t ranks) const;

  [[nodiscard]] DataType element_type() const { return element_->type; }
  [[nodiscard]] bool is_complex() const { return element_->complex; }

  /// What keeps the memory alive.
  [[nodiscard]] std::span<const nb::object> owners() const {
    return {owners_.data(), owner_count_};
  }

 private:
  /// A complex number is two elements of `type`.
  struct ElementType {
    static ElementType of(nb::handle code);

    DataType type;
    bool complex;
    bool operator==(const ElementType&) const = default;
  };

  Buffer read(nb::handle object, const char* name, bool writable);
  Buffer accept(void* data, std::size_t bytes, nb::handle element_code, nb::handle owner);
  void follow(Stream stream);

  Device device_;
  nb::handle stream_argument_;
  std::optional<Stream> stream_;
  std::optional<ElementType> element_;
  std::array<nb::object, 6> owners_;
  std::size_t owner_count_ = 0;
};

/// The same for a call on a communicator.
class CommunicatorCall : public ArgumentReader {
 public:
  CommunicatorCall(CommunicatorHandle& self, nb::handle stream)
      : ArgumentReader(self.comm.device(), stream), handle_(self) {}

  /// `prefix` comes before "counts" and "offsets" in the arguments' names.
  PieceLists pieces(nb::handle counts, nb::handle offsets, const char* prefix = "") const;

  [[nodiscard]] std::vector<int> parts(nb::handle counts) const;

  /// Runs `work(comm, stream)` without the GIL. In a group, the arguments then live until it ends.
  template <class Work>
  void run(Work&& work) {
    const Stream on = stream();
    without_gil([&] { work(handle_.comm, on); });
    hold_if_queued();
  }

 private:
  std::vector<std::size_t> sizes(nb::handle sequence, const std::string& name) const;
  void hold_if_queued();

  CommunicatorHandle& handle_;
};

/// Keeps `object` alive until the calls of this thread's open group are done.
void hold_for_group(nb::handle object);

nb::dict statistics_of(const Communicator& comm);

void bind_collectives(nb::class_<CommunicatorHandle>& type);

}  // namespace allfold::python
