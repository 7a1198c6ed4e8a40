#include "health/board_file.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <map>

#include "health/board.hpp"
#include "util/math.hpp"
#include "util/process.hpp"

namespace allfold::health {
namespace {

using bootstrap::SharedMemory;

/// A board's place is never used again, and `allfold status` maps the whole file.
constexpr std::uint64_t longest_board_file = 1 << 30;

struct BoardFile {
  std::shared_ptr<SharedMemory> memory;
  /// The same in all processes, and never 0.
  std::uint64_t id;
  /// By offset.
  std::map<std::uint64_t, std::weak_ptr<SharedMemory>> boards{};
};

/// By the ranks' processes. The list for replicas is empty.
using BoardFiles = Guarded<std::map<std::vector<std::uint64_t>, std::weak_ptr<BoardFile>>>;

/// After the board comes the number of its mappings, in all processes.
using MappingCount = std::atomic<std::uint64_t>;

std::size_t room_for_board(std::size_t bytes) {
  return round_up(bytes + sizeof(MappingCount), getpagesize());
}

MappingCount& mappings_of(const SharedMemory& board) {
  return *reinterpret_cast<MappingCount*>(board.data() + board.size() - sizeof(MappingCount));
}

// These three need the lock of `BoardFiles`.

/// The offset of new room at the file's end, or 0 if it has none. Only rank 0's process calls it.
std::uint64_t extend(const BoardFile& file, std::size_t room) try {
  const std::uint64_t end = file_size(file.memory->fd());
  if (end + room > longest_board_file) return 0;
  grow_file(file.memory->fd(), end + room);
  return end;
} catch (const ResourceError&) {
  return 0;
}

std::shared_ptr<BoardFile> remember(const std::vector<std::uint64_t>& processes,
                                    std::shared_ptr<SharedMemory> memory, std::uint64_t id) {
  auto& files = per_process<BoardFiles>().value;
  std::erase_if(files, [](const auto& entry) { return entry.second.expired(); });
  std::shared_ptr<BoardFile> file = files[processes].lock();
  if (!file || file->id != id)
    files[processes] = file = std::make_shared<BoardFile>(BoardFile{std::move(memory), id});
  return file;
}

/// The ranks of one process get the same object. The last process to let go frees the pages.
std::shared_ptr<SharedMemory> map_board(const std::shared_ptr<BoardFile>& file,
                                        std::uint64_t offset, std::size_t room) {
  std::erase_if(file->boards, [](const auto& entry) { return entry.second.expired(); });
  if (auto known = file->boards[offset].lock()) return known;
  auto made =
      std::make_unique<SharedMemory>(*file->memory, offset, room, Mapping::Access::read_write);
  ++mappings_of(*made);
  const auto release = [kept = file, owner = process_token()](SharedMemory* board) mutable {
    if (owner == process_token() && --mappings_of(*board) == 0)
      madvise(board->data(), board->size(), MADV_REMOVE);
    std::default_delete<SharedMemory>{}(board);
    // The deleter itself lasts as long as the file's weak pointer to the board.
    kept.reset();
  };
  std::shared_ptr<SharedMemory> board(made.release(), release);
  file->boards[offset] = board;
  return board;
}

}  // namespace

std::shared_ptr<SharedMemory> share_board_memory(bootstrap::Bootstrap& bootstrap,
                                                 std::size_t bytes) {
  struct BoardPlace {
    std::uint64_t file;
    /// Only rank 0 has one.
    std::uint64_t offset;
  };
  const std::size_t room = room_for_board(bytes);
  auto& [mutex, files] = per_process<BoardFiles>();
  std::unique_lock lock(mutex);
  std::shared_ptr<BoardFile> file = files[bootstrap.processes()].lock();
  const BoardPlace own{file ? file->id : 0,
                       file && bootstrap.rank() == 0 ? extend(*file, room) : 0};
  lock.unlock();
  const std::vector<BoardPlace> all = bootstrap.all_gather(own);
  const std::uint64_t offset = all[0].offset;
  if (file && offset != 0 &&
      std::ranges::count(all, file->id, &BoardPlace::file) == std::ssize(all)) {
    const std::uint64_t end = file_size(file->memory->fd());
    if (offset > end || room > end - offset) throw bootstrap::lost_in_set_up(0);
    lock.lock();
    return map_board(file, offset, room);
  }
  // A file is passed only once, since to close a second descriptor of it would drop the locks.
  std::shared_ptr<SharedMemory> memory =
      bootstrap.share_memory(board_file_name, room, SharedMemory::File::kept);
  bootstrap.barrier();
  lock.lock();
  return map_board(remember(bootstrap.processes(), std::move(memory), bootstrap.hash() | 1U), 0,
                   room);
}

std::shared_ptr<SharedMemory> make_replica_memory(std::size_t bytes) {
  const std::size_t room = room_for_board(bytes);
  auto& [mutex, files] = per_process<BoardFiles>();
  const std::lock_guard lock(mutex);
  std::shared_ptr<BoardFile> file = files[{}].lock();
  const std::uint64_t offset = file ? extend(*file, room) : 0;
  if (offset == 0) {
    file = remember({},
                    SharedMemory::attach(make_memory_file(board_file_name, room), room,
                                         SharedMemory::File::kept),
                    random_word() | 1U);
  }
  return map_board(file, offset, room);
}

void for_each_board(const SharedMemory& file,
                    const std::function<void(const SharedMemory&)>& look) {
  const auto end = static_cast<off_t>(std::min(file_size(file.fd()), longest_board_file));
  const off_t page = getpagesize();
  for (off_t offset = 0; offset < end; offset += page) {
    // It skips the pages that were never touched, or have been freed.
    const off_t next = lseek(file.fd(), offset, SEEK_DATA);
    if (next < 0 && errno == ENXIO) return;
    offset = std::max(offset, next / page * page);
    std::uint64_t layout = 0;
    static_assert(offsetof(BoardHeader, layout) == 0);
    if (end - offset < static_cast<off_t>(sizeof(BoardHeader)) ||
        pread(file.fd(), &layout, sizeof layout, offset) != sizeof layout ||
        layout != BoardHeader::current_layout)
      continue;
    const SharedMemory board(file, offset, end - offset, Mapping::Access::read);
    look(board);
    const BoardHeader& header = Board(board.data(), 0, false).header();
    const int size = std::clamp<int>(header.size, 1, max_ranks);
    offset += static_cast<off_t>(room_for_board(Board::bytes(size, header.owner != 0))) - page;
  }
}

}  // namespace allfold::health
