// GPU memory is a memfd, so that handles to it work between real processes.
#pragma once

#include <sys/types.h>

#include <atomic>
#include <bitset>
#include <optional>

#include "fake_cuda/state.hpp"

namespace allfold::fake {

/// Names a memfd of a process that is alive.
struct FileName {
  pid_t process;
  int descriptor;
};

/// The first page of the file, which all processes that have the memory share.
struct FileHeader {
  /// `host` for a multicast object, which has no memory of its own.
  int gpu;
  std::size_t bytes;
  bool is_exportable;
  std::atomic<bool> is_freed;
  /// The processes that have it open through legacy IPC.
  std::atomic<pid_t> importers[4 * most_gpus];

  // For a multicast object.
  int members;
  std::atomic<unsigned> added_gpus;
  std::atomic<unsigned> bound_gpus;
  FileName bound[most_gpus];
};

/// One process's hold on physical memory or on a multicast object.
class Memory {
 public:
  static std::shared_ptr<Memory> create(int gpu, std::size_t bytes);
  /// Null if it is gone.
  static std::shared_ptr<Memory> open(FileName name);
  explicit Memory(int descriptor);
  Memory(const Memory&) = delete;
  Memory& operator=(const Memory&) = delete;
  ~Memory();

  [[nodiscard]] FileHeader& header() const { return *header_; }
  [[nodiscard]] FileName name() const;
  [[nodiscard]] std::byte* data() const;
  /// At `address`, or anywhere if that is null.
  std::byte* map(void* address) const;

  /// For a multicast object, by GPU: what this process has bound to it.
  std::map<int, std::shared_ptr<Memory>> bound;

 private:
  Counted counted_{"physical allocation"};
  int descriptor_;
  FileHeader* header_;
};

enum class MappingKind : std::uint8_t { allocated, imported, virtual_memory, pinned, registered };

/// A range of addresses that CUDA knows.
struct Mapped {
  [[nodiscard]] bool holds(const void* address, std::size_t length) const;
  [[nodiscard]] bool is_open_to(int gpu) const;
  /// The GPU that has the memory, or `host`.
  [[nodiscard]] int owner() const { return memory ? memory->header().gpu : host; }

  MappingKind kind;
  std::byte* start;
  std::size_t bytes;
  /// Null for host memory.
  std::shared_ptr<Memory> memory;
  /// The GPUs that have been given access.
  std::bitset<most_gpus> access;
  std::uint64_t identity;
  /// Whether a thread is in `cuMemSetAccess` for it.
  bool is_being_opened = false;
  /// For a multicast view, by GPU.
  std::map<int, std::shared_ptr<Memory>> members{};
  /// Empty once it has been unmapped.
  std::optional<Counted> counted{};
};

Mapped& add_mapping(MappingKind kind, void* start, std::size_t bytes,
                    std::shared_ptr<Memory> memory = nullptr);
/// The one around `address`, or null.
std::shared_ptr<Mapped> find_mapping(const void* address);
/// The one of this kind that starts at `address`. Anything else is a misuse.
Mapped& require_mapping(const ApiCall& call, const void* address, MappingKind kind);
/// GPU addresses stay reserved, so that a stale one is never taken for another allocation's.
void remove_mapping(Mapped& mapping);
std::vector<Mapped*> all_mappings();
/// Whether the driver lets this process map memory of `gpu`.
bool may_import_from(int gpu);

}  // namespace allfold::fake
