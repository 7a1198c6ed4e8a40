// The part of MPI that the benchmark uses, in the binary interfaces of Open MPI and of MPICH.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "allfold/types.hpp"
#include "bench/contenders/library.hpp"

namespace allfold::bench {

struct MpiApi {
  /// An address in Open MPI and an int in MPICH. As an argument, either takes one word.
  using Handle = std::intptr_t;
  using In = const void*;
  using Out = void*;

  /// Open MPI's plug-ins expect its symbols to be global.
  explicit MpiApi(const std::string& path)
      : library(path, {"libmpi.so.40", "libmpi.so.12", "libmpich.so.12"}, RTLD_GLOBAL) {}

  [[nodiscard]] Handle constant(const std::string& open_mpi_name, Handle mpich_value) const {
    if (!is_open_mpi) return mpich_value;
    return reinterpret_cast<Handle>(library.find("ompi_mpi_" + open_mpi_name));
  }

  [[nodiscard]] std::optional<Handle> handle(DataType type) const {
    switch (type) {
      case DataType::int8: return constant("int8_t", 0x4c000137);
      case DataType::int16: return constant("int16_t", 0x4c000238);
      case DataType::int32: return constant("int32_t", 0x4c000439);
      case DataType::int64: return constant("int64_t", 0x4c00083a);
      case DataType::uint8: return constant("uint8_t", 0x4c00013b);
      case DataType::uint16: return constant("uint16_t", 0x4c00023c);
      case DataType::uint32: return constant("uint32_t", 0x4c00043d);
      case DataType::uint64: return constant("uint64_t", 0x4c00083e);
      case DataType::float32: return constant("float", 0x4c00040a);
      case DataType::float64: return constant("double", 0x4c00080b);
      default: return std::nullopt;
    }
  }

  [[nodiscard]] std::optional<Handle> handle(Op op) const {
    switch (op) {
      case Op::max: return constant("op_max", 0x58000001);
      case Op::min: return constant("op_min", 0x58000002);
      case Op::sum: return constant("op_sum", 0x58000003);
      case Op::prod: return constant("op_prod", 0x58000004);
      case Op::bit_and: return constant("op_band", 0x58000006);
      case Op::bit_or: return constant("op_bor", 0x58000008);
      case Op::bit_xor: return constant("op_bxor", 0x5800000a);
      default: return std::nullopt;
    }
  }

  Library library;
  bool is_open_mpi = library.find("ompi_mpi_comm_world") != nullptr;
  Handle world = constant("comm_world", 0x44000000);
  Out in_place = reinterpret_cast<Out>(Handle{is_open_mpi ? 1 : -1});
  Out no_statuses = reinterpret_cast<Out>(Handle{is_open_mpi ? 0 : 1});
  std::size_t request_bytes = is_open_mpi ? sizeof(void*) : sizeof(int);

  Function<int*, char***> init{library, "MPI_Init"};
  Function<> finalize{library, "MPI_Finalize"};
  Function<char*, int*> library_version{library, "MPI_Get_library_version"};
  Function<Handle, int*> rank{library, "MPI_Comm_rank"};
  Function<Handle, int*> size{library, "MPI_Comm_size"};
  Function<Handle> barrier{library, "MPI_Barrier"};
  Function<In, Out, int, Handle, Handle, Handle> all_reduce{library, "MPI_Allreduce"};
  Function<In, Out, int, Handle, Handle, int, Handle> reduce{library, "MPI_Reduce"};
  Function<In, Out, int, Handle, Handle, Handle> reduce_scatter{library,
                                                                "MPI_Reduce_scatter_block"};
  Function<In, int, Handle, Out, int, Handle, Handle> all_gather{library, "MPI_Allgather"};
  Function<In, int, Handle, Out, int, Handle, Handle> all_to_all{library, "MPI_Alltoall"};
  Function<In, int, Handle, Out, int, Handle, int, Handle> gather{library, "MPI_Gather"};
  Function<In, int, Handle, Out, int, Handle, int, Handle> scatter{library, "MPI_Scatter"};
  Function<In, int, Handle, int, Handle> broadcast{library, "MPI_Bcast"};
  Function<In, int, Handle, int, int, Handle, Out> send{library, "MPI_Isend"};
  Function<Out, int, Handle, int, int, Handle, Out> recv{library, "MPI_Irecv"};
  Function<int, Out, Out> wait_all{library, "MPI_Waitall"};
};

}  // namespace allfold::bench
