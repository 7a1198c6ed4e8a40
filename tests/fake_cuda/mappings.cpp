#include "fake_cuda/mappings.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>

namespace allfold::fake {
namespace {

/// A multiple of every page size.
constexpr std::size_t header_bytes = 65536;

std::map<const std::byte*, std::shared_ptr<Mapped>>& mappings() {
  static auto* const all = new std::map<const std::byte*, std::shared_ptr<Mapped>>;
  return *all;
}

void* map_file(void* address, std::size_t bytes, int descriptor, std::size_t offset) {
  void* mapped = mmap(address, bytes, PROT_READ | PROT_WRITE,
                      MAP_SHARED | (address != nullptr ? MAP_FIXED : 0), descriptor, offset);
  if (mapped == MAP_FAILED) report_misuse("the system refused to map a file");
  return mapped;
}

std::size_t size_of_file(int descriptor) {
  struct stat facts {};
  fstat(descriptor, &facts);
  return facts.st_size;
}

}  // namespace

std::shared_ptr<Memory> Memory::create(int gpu, std::size_t bytes) {
  const int descriptor = memfd_create("fake-gpu", MFD_CLOEXEC);
  if (ftruncate(descriptor, header_bytes + bytes) != 0) report_misuse("the system refused a file");
  auto memory = std::make_shared<Memory>(descriptor);
  memory->header().gpu = gpu;
  memory->header().bytes = bytes;
  return memory;
}

std::shared_ptr<Memory> Memory::open(FileName name) {
  const std::string path = concat("/proc/", name.process, "/fd/", name.descriptor);
  const int descriptor = name.process == getpid() ? fcntl(name.descriptor, F_DUPFD_CLOEXEC, 0)
                                                  : ::open(path.c_str(), O_RDWR | O_CLOEXEC);
  return descriptor < 0 ? nullptr : std::make_shared<Memory>(descriptor);
}

Memory::Memory(int descriptor)
    : descriptor_(descriptor),
      header_(
          static_cast<FileHeader*>(map_file(nullptr, size_of_file(descriptor), descriptor, 0))) {}

Memory::~Memory() {
  munmap(header_, header_bytes + header_->bytes);
  close(descriptor_);
}

FileName Memory::name() const { return {getpid(), descriptor_}; }

std::byte* Memory::data() const { return reinterpret_cast<std::byte*>(header_) + header_bytes; }

std::byte* Memory::map(void* address) const {
  return static_cast<std::byte*>(map_file(address, header_->bytes, descriptor_, header_bytes));
}

bool Mapped::holds(const void* address, std::size_t length) const {
  const auto* first = static_cast<const std::byte*>(address);
  return counted && first >= start && first + length <= start + bytes;
}

bool Mapped::is_open_to(int gpu) const {
  return !memory || access[gpu] ||
         (kind == MappingKind::allocated && state().contexts[gpu].enabled_peers.contains(owner()));
}

Mapped& add_mapping(MappingKind kind, void* start, std::size_t bytes,
                    std::shared_ptr<Memory> memory) {
  static constexpr std::array names{"allocation", "IPC import", "mapping", "pinned allocation",
                                    "registration of host memory"};
  static std::uint64_t identities = 0;
  auto* first = static_cast<std::byte*>(start);
  std::shared_ptr<Mapped>& mapping = mappings()[first];
  mapping = std::make_shared<Mapped>();
  mapping->kind = kind;
  mapping->start = first;
  mapping->bytes = bytes;
  mapping->memory = std::move(memory);
  mapping->identity = ++identities;
  mapping->counted.emplace(names.at(static_cast<int>(kind)));
  return *mapping;
}

std::shared_ptr<Mapped> find_mapping(const void* address) {
  const auto after = mappings().upper_bound(static_cast<const std::byte*>(address));
  if (after == mappings().begin() || !std::prev(after)->second->holds(address, 1)) return nullptr;
  return std::prev(after)->second;
}

Mapped& require_mapping(const ApiCall& call, const void* address, MappingKind kind) {
  const std::shared_ptr<Mapped> mapping = find_mapping(address);
  call.require(mapping && mapping->start == address && mapping->kind == kind,
               "no memory of this kind starts at that address");
  return *mapping;
}

void remove_mapping(Mapped& mapping) {
  constexpr int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED;
  if (mapping.kind != MappingKind::registered &&
      mmap(mapping.start, mapping.bytes, PROT_NONE, flags, -1, 0) == MAP_FAILED)
    report_misuse("the system refused to unmap memory");
  mapping.memory.reset();
  mapping.members.clear();
  mapping.counted.reset();
  const std::byte* const start = mapping.start;
  mappings().erase(start);
}

std::vector<Mapped*> all_mappings() {
  std::vector<Mapped*> all;
  for (const auto& [start, mapping] : mappings()) all.push_back(mapping.get());
  return all;
}

bool may_import_from(int gpu) {
  return gpu == host || !state().machine.isolates_processes || ordinal_of(gpu) >= 0;
}

bool is_known_to_cuda(const void* address) { return find_mapping(address) != nullptr; }

std::size_t mapped_bytes() {
  const std::lock_guard lock(state().mutex);
  std::size_t bytes = 0;
  for (const Mapped* mapping : all_mappings()) bytes += mapping->memory ? mapping->bytes : 0;
  return bytes;
}

std::size_t pinned_bytes() {
  const std::lock_guard lock(state().mutex);
  std::size_t bytes = 0;
  for (const Mapped* mapping : all_mappings()) bytes += mapping->memory ? 0 : mapping->bytes;
  return bytes;
}

int AddressSpace::check(const void* address, std::size_t bytes) {
  if (bytes == 0) return gpu_;
  if (latest_ && latest_->holds(address, bytes)) return latest_->owner();
  const std::shared_ptr<const Mapped> found = find_mapping(address);
  const auto refuse = [&](const auto&... reason) {
    report_misuse(
        concat(user_, " on GPU ", gpu_, " uses ", bytes, " bytes at ", address, ", ", reason...));
  };
  if (!found) refuse("which are not mapped or have been freed");
  if (!found->holds(address, bytes)) refuse("which run past the end of their allocation");
  if (!found->is_open_to(gpu_)) refuse("but has no access to that memory of GPU ", found->owner());
  latest_ = found;
  return found->owner();
}

std::vector<std::byte*> AddressSpace::members(const void* address, std::size_t bytes) {
  if (bytes == 0) return {};
  check(address, bytes);
  if (latest_->members.empty()) report_misuse(concat(user_, " needs a multicast address"));
  std::vector<std::byte*> all;
  for (const auto& [gpu, memory] : latest_->members) {
    if ((latest_->memory->header().bound_gpus >> gpu & 1U) == 0)
      report_misuse(concat(user_, " uses a multicast object from which GPU ", gpu, " is unbound"));
    all.push_back(memory->data() + (static_cast<const std::byte*>(address) - latest_->start));
  }
  return all;
}

}  // namespace allfold::fake
