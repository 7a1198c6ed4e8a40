// The part of NCCL's binary interface that the benchmark uses.
#pragma once

#include <algorithm>
#include <array>
#include <optional>
#include <string>

#include "allfold/types.hpp"
#include "bench/contenders/library.hpp"

namespace allfold::bench {

struct NcclApi {
  struct Id {
    std::array<char, 128> bytes;
  };
  /// A communicator, a stream, a registration or a window.
  using Handle = void*;
  using In = const void*;
  using Out = void*;
  using Count = std::size_t;

  static constexpr int symmetric_window = 1;
  /// In the order of their codes.
  static constexpr std::array ops{Op::sum, Op::prod, Op::max, Op::min, Op::avg};
  static constexpr std::array types{
      DataType::int8,    DataType::uint8,    DataType::int32,       DataType::uint32,
      DataType::int64,   DataType::uint64,   DataType::float16,     DataType::float32,
      DataType::float64, DataType::bfloat16, DataType::float8_e4m3, DataType::float8_e5m2};

  template <class T, std::size_t N>
  static std::optional<int> code(T value, const std::array<T, N>& known) {
    const auto found = std::find(known.begin(), known.end(), value);
    if (found == known.end()) return std::nullopt;
    return static_cast<int>(found - known.begin());
  }

  explicit NcclApi(const std::string& path) : library(path, {"libnccl.so.2"}, RTLD_LOCAL) {}

  Library library;
  Function<int*> version{library, "ncclGetVersion"};
  Function<Id*> make_id{library, "ncclGetUniqueId"};
  Function<Handle*, int, Id, int> init{library, "ncclCommInitRank"};
  Function<Handle> destroy{library, "ncclCommDestroy"};
  Function<void**, Count> allocate{library, "ncclMemAlloc"};
  Function<void*> deallocate{library, "ncclMemFree"};
  Function<Handle, Out, Count, Handle*> register_buffer{library, "ncclCommRegister"};
  Function<Handle, Handle> drop_buffer{library, "ncclCommDeregister"};
  Function<Handle, Out, Count, Handle*, int> register_window{library, "ncclCommWindowRegister"};
  Function<Handle, Handle> drop_window{library, "ncclCommWindowDeregister"};
  Function<> group_start{library, "ncclGroupStart"};
  Function<> group_end{library, "ncclGroupEnd"};
  Function<In, Out, Count, int, int, Handle, Handle> all_reduce{library, "ncclAllReduce"};
  Function<In, Out, Count, int, int, int, Handle, Handle> reduce{library, "ncclReduce"};
  Function<In, Out, Count, int, int, Handle, Handle> reduce_scatter{library, "ncclReduceScatter"};
  Function<In, Out, Count, int, Handle, Handle> all_gather{library, "ncclAllGather"};
  Function<In, Out, Count, int, int, Handle, Handle> broadcast{library, "ncclBroadcast"};
  Function<In, Count, int, int, Handle, Handle> send{library, "ncclSend"};
  Function<Out, Count, int, int, Handle, Handle> recv{library, "ncclRecv"};
  /// These three came in NCCL 2.28.
  Function<In, Out, Count, int, Handle, Handle> all_to_all{library, "ncclAlltoAll"};
  Function<In, Out, Count, int, int, Handle, Handle> gather{library, "ncclGather"};
  Function<In, Out, Count, int, int, Handle, Handle> scatter{library, "ncclScatter"};
};

}  // namespace allfold::bench
