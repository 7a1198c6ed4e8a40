// What the parts of the fake share. One lock guards all of it, and kernels run under that lock too.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <condition_variable>
#include <functional>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "fake_cuda/fake.hpp"
#include "util/text.hpp"

namespace allfold::fake {

/// Stands for the host where the machine's number of a GPU is expected.
inline constexpr int host = -1;
inline constexpr int most_gpus = 16;

/// Advances a piece of work without blocking, and returns whether it has finished. A copy of one
/// that has not begun does the same work again.
using Step = std::function<bool()>;

struct Work;
struct Mapped;

/// One GPU's primary context.
struct Context {
  int resident_blocks = 0;
  int unfinished_work = 0;
  /// How many threads wait for all of its work. They hold up its launches meanwhile.
  int synchronizers = 0;
  /// The time that its copies have taken, by the speeds of the machine's links.
  double milliseconds = 0;
  std::set<const void*> loaded_kernels;
  std::set<int> enabled_peers;
};

struct State {
  Machine machine = Machine::of(1, {});
  /// By CUDA's ordinal.
  std::vector<int> visible{0};
  Context contexts[most_gpus];
  std::mutex mutex;
  std::condition_variable work_finished;
  std::map<std::string, int, std::less<>> calls;
  /// The calls in which threads are blocked.
  std::multiset<std::string> blocked;
  /// How many objects of each kind exist.
  std::map<std::string, int> live;
};

State& state();

[[noreturn]] void report_misuse(const std::string& reason);

/// Counts its owner among the objects that must be gone in the end.
class Counted {
 public:
  explicit Counted(const char* kind) : count_(state().live[kind]) { ++count_; }
  Counted(const Counted&) = delete;
  Counted& operator=(const Counted&) = delete;
  ~Counted() { --count_; }

 private:
  int& count_;
};

/// Holds the lock during one function of the API.
class ApiCall {
 public:
  explicit ApiCall(const char* name);

  [[nodiscard]] const char* name() const { return name_; }
  /// Whether this is the call that the test has chosen to fail.
  [[nodiscard]] bool is_refused() const;
  /// The GPU of the thread's context. With none, the runtime would make one that nobody asked for.
  [[nodiscard]] int gpu() const;
  /// The thread's context must be that of `owner`, the GPU of the call's `object`.
  void require_context(int owner, const char* object) const;
  /// For the calls that CUDA forbids during a capture, unless the thread's mode is relaxed.
  void require_no_capture() const;
  void require(bool condition, const std::string& complaint) const;

  /// Lets other threads into the API for a moment, as a slow call of the driver does.
  void linger();
  void block_until(const std::function<bool()>& condition);
  /// Waits for all work on `gpu`, or with `host` on every GPU.
  void synchronize(int gpu);

 private:
  const char* name_;
  std::unique_lock<std::mutex> lock_;
};

// devices.cpp

/// The machine's number of the GPU with this ordinal, or `host` if there is none.
int gpu_at(int ordinal);
/// -1 if the process cannot see it.
int ordinal_of(int gpu);
bool can_access(int gpu, int owner);

// mappings.cpp

/// A kernel's view of memory. Every access to what its GPU cannot reach is a misuse.
class AddressSpace {
 public:
  AddressSpace(int gpu, const char* user) : gpu_(gpu), user_(user) {}

  /// Returns the GPU that has the memory, or `host`.
  int check(const void* address, std::size_t bytes);
  /// Where each GPU has the memory behind a multicast address.
  std::vector<std::byte*> members(const void* address, std::size_t bytes);

 private:
  int gpu_;
  const char* user_;
  std::shared_ptr<const Mapped> latest_;
};

bool is_known_to_cuda(const void* address);

// scheduler.cpp, streams.cpp and graphs.cpp

/// Says that something has moved on a GPU, so that the machine is not deadlocked.
void note_progress();
/// Puts work on a stream, or into its capture. Returns null in that case.
std::shared_ptr<Work> enqueue(ApiCall& call, cudaStream_t stream, std::string name, Step step);
void await(ApiCall& call, const std::shared_ptr<Work>& work);
/// Whether a capture keeps this thread from the calls that are unsafe during one.
bool capture_forbids_unsafe_calls();

// kernels.cpp

/// Copies the arguments of a launch of the kernel that is registered under `name`.
Step prepare_kernel(const std::string& name, int gpu, dim3 blocks, dim3 threads, void** arguments);

}  // namespace allfold::fake
