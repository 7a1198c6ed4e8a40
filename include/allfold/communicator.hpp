#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "allfold/buffer.hpp"
#include "allfold/error.hpp"
#include "allfold/export.hpp"
#include "allfold/hold.hpp"
#include "allfold/options.hpp"
#include "allfold/reduce_op.hpp"
#include "allfold/rms_norm.hpp"
#include "allfold/statistics.hpp"
#include "allfold/types.hpp"
#include "allfold/unique_id.hpp"

namespace allfold {

namespace comm {
class CommunicatorState;
}

/// The pieces of an uneven buffer, one for each rank, in elements.
struct Pieces {
  std::span<const std::size_t> counts;
  /// Where each piece starts. Empty: they lie end to end and fill the buffer.
  std::span<const std::size_t> offsets{};
};

/// How many parts each rank brings to a reduction. It is the same on all ranks, and may have zeros.
struct Parts {
  static constexpr int most = 4096;

  /// Explicit, so that a list in braces is never ambiguous between this and `Pieces`.
  constexpr explicit Parts(std::span<const int> each_rank) : counts(each_rank) {}

  std::span<const int> counts;
};

/// How far a rank had got in the communicator that it shrank.
struct Survivor {
  int old_rank = 0;
  /// All its calls up to the one with this number had finished. A group finishes as a whole.
  std::uint64_t last_finished_call = 0;
  /// Unlike that number, this leaves sends and receives out, so ranks can compare it.
  std::uint64_t finished_collectives = 0;

  bool operator==(const Survivor&) const = default;
};

/// Keeps a buffer registered until it is destroyed or reset.
using Registration = std::shared_ptr<void>;

/// One rank's end of a set of ranks that make the same collective calls in the same order.
///
/// On the CPU a call returns when its result is ready (see group.hpp for the non-blocking form).
/// On a GPU it is ordered on `stream`, and a failure surfaces in `synchronize`, `error` or the
/// next call. One thread at a time may make calls; `abort` and the const members suit any thread.
///
/// Below, n is `size()`. Buffers may not overlap, except in the in-place form that each call names.
class ALLFOLD_API Communicator {
 public:
  /// The `color` of a rank that takes part in `split` but joins no new communicator.
  static constexpr int no_color = -1;

  /// Holds no rank.
  Communicator();
  /// Joins as `rank` of `size` and waits for the bootstrap. In a group, it is ready when that ends.
  Communicator(int size, int rank, const UniqueId& id, const Options& options = {});
  /// Joins the job that `allfold run`, `torchrun`, `mpirun` or `srun` started; with no launcher,
  /// makes a communicator of one rank. The default GPU is the local rank modulo their number.
  static Communicator from_environment(const Options& options = {});
  /// Makes every rank in this process: rank i on `devices[i]`.
  static std::vector<Communicator> create_all(std::span<const Device> devices,
                                              const Options& options = {});
  /// Makes `size` ranks in this process, all on the device of `options`.
  static std::vector<Communicator> create_all(int size, const Options& options = {});

  Communicator(Communicator&& other) noexcept;
  Communicator& operator=(Communicator&& other) noexcept;
  ~Communicator();

  /// False if it holds no rank: default-made, moved from, destroyed, or split with `no_color`.
  explicit operator bool() const;
  [[nodiscard]] int rank() const;
  [[nodiscard]] int size() const;
  /// Hosts are numbered from 0, in the order of their first ranks.
  [[nodiscard]] int host_of(int rank) const;
  /// That rank's number in the whole job: the launcher's, or else that in the first communicator.
  [[nodiscard]] int global_rank_of(int rank) const;
  [[nodiscard]] std::string name() const;
  /// Local. A longer name than `Options::most_name_bytes` is cut short.
  void set_name(std::string_view name) const;
  [[nodiscard]] Device device() const;
  /// A random number that is the same on all ranks, and differs between communicators.
  [[nodiscard]] std::uint64_t hash() const;
  /// The options in force, with the device, timeout and instruction set filled in.
  [[nodiscard]] Options options() const;
  /// How this rank's latest collective ran.
  [[nodiscard]] Choice last_choice() const;
  /// Local, and never waits for a call. Other ranks' figures may be a moment old.
  [[nodiscard]] Statistics statistics() const;

  /// Every rank gets the reduction of all inputs. In place: `send` is `recv`.
  void all_reduce(ConstBuffer send, Buffer recv, const ReduceOp& op, Stream stream = {});
  void all_reduce(Buffer in_place, const ReduceOp& op, Stream stream = {}) {
    all_reduce(in_place, in_place, op, stream);
  }
  /// Sums rows over the ranks, adds a residual and applies RMSNorm, with bits that depend on no
  /// other row. `recv` has the type of `send`, or float8_e4m3. In place: `send` is `recv`.
  void all_reduce_rms_norm(ConstBuffer send, Buffer recv, const RmsNorm& norm, Stream stream = {});
  /// Only `root` gets the reduction; the others' `recv` is ignored. In place: `send` is `recv`.
  void reduce(ConstBuffer send, Buffer recv, const ReduceOp& op, int root, Stream stream = {});
  /// Rank r gets piece r of the reduction; `send` holds n pieces. In place: `recv` is piece r.
  void reduce_scatter(ConstBuffer send, Buffer recv, const ReduceOp& op, Stream stream = {});
  /// The same with uneven pieces of `send`. Every rank passes the same counts.
  void reduce_scatter(ConstBuffer send, Pieces pieces, Buffer recv, const ReduceOp& op,
                      Stream stream = {});

  // The same reductions over parts, whose result does not depend on which rank has which. `send`
  // holds this rank's parts end to end, and each is like the `send` above. `recv` may have another
  // float type with the same accumulator. In place, `recv` lies in the first part and has its type.

  void all_reduce(ConstBuffer send, Parts parts, Buffer recv, const ReduceOp& op,
                  Stream stream = {});
  /// The sum has the type of the weight.
  void all_reduce_rms_norm(ConstBuffer send, Parts parts, Buffer recv, const RmsNorm& norm,
                           Stream stream = {});
  /// A rank with no parts takes their length from `recv`, even if it is not `root`.
  void reduce(ConstBuffer send, Parts parts, Buffer recv, const ReduceOp& op, int root,
              Stream stream = {});
  void reduce_scatter(ConstBuffer send, Parts parts, Buffer recv, const ReduceOp& op,
                      Stream stream = {});
  void reduce_scatter(ConstBuffer send, Parts parts, Pieces pieces, Buffer recv, const ReduceOp& op,
                      Stream stream = {});

  /// Piece r of every `recv` gets rank r's `send`. In place: `send` is this rank's piece.
  void all_gather(ConstBuffer send, Buffer recv, Stream stream = {});
  /// The same with uneven pieces of `recv`. Every rank passes the same counts.
  void all_gather(ConstBuffer send, Buffer recv, Pieces pieces, Stream stream = {});
  /// `all_gather` to `root` alone; the others' `recv` is ignored.
  void gather(ConstBuffer send, Buffer recv, int root, Stream stream = {});
  /// Rank r gets piece r of `root`'s `send`; the others' `send` is ignored. In place: `root`'s
  /// `recv` is its own piece.
  void scatter(ConstBuffer send, Buffer recv, int root, Stream stream = {});
  /// Every rank gets `root`'s `send`; the others' `send` is ignored. In place: `send` is `recv`.
  void broadcast(ConstBuffer send, Buffer recv, int root, Stream stream = {});
  void broadcast(Buffer in_place, int root, Stream stream = {}) {
    broadcast(in_place, in_place, root, stream);
  }
  /// Piece j of rank i's `send` becomes piece i of rank j's `recv`. In place: `send` is `recv`.
  void all_to_all(ConstBuffer send, Buffer recv, Stream stream = {});
  /// The same with uneven pieces. In place: `send` is `recv` and both have the same pieces.
  void all_to_all(ConstBuffer send, Pieces send_pieces, Buffer recv, Pieces recv_pieces,
                  Stream stream = {});
  /// Completes on no rank before every rank has reached it.
  void barrier(Stream stream = {});
  /// Compares a digest of every rank's `buffer`. If they differ, all ranks throw a DivergenceError
  /// that names those outside the majority. It waits for `stream`, so no group or graph can hold
  /// it.
  void check_equal(ConstBuffer buffer, Stream stream = {});

  /// Sends to one peer are matched with its receives in order, and must agree in type and count.
  /// A send may wait for its receive: put an exchange, or a send to oneself, in a group.
  void send(ConstBuffer data, int peer, Stream stream = {});
  void recv(Buffer data, int peer, Stream stream = {});
  /// Whether `peer` has begun a send that has not been received yet. Never waits. CPU only. If
  /// none can come because `peer` has died or failed, it throws, and the communicator stays usable.
  [[nodiscard]] bool has_message(int peer) const;
  /// Why no message can come from `peer`, if it has ended in any way and all that it sent has been
  /// received. Never waits, and the communicator stays usable. CPU only.
  [[nodiscard]] std::optional<Error> end_of_messages(int peer) const;

  /// Ranks that pass the same `color` form a new communicator, ordered by `key`, then by rank.
  /// Every rank calls it. Unset options are inherited.
  [[nodiscard]] Communicator split(int color, int key, const Options& options = {});
  /// A new communicator of the ranks that are left, in their old order. It drops the ranks that
  /// have ended or are cut off, and `exclude`, which is the same on every caller. If that is empty,
  /// it drops the ranks that timed out. Every other rank calls it; it works after a failure. At
  /// most one set of ranks carries on, and the others get a PeerLostError.
  [[nodiscard]] Communicator shrink(std::span<const int> exclude = {}, const Options& options = {},
                                    const ShrinkOptions& safeguards = {});
  /// For a communicator that `shrink` made, one for each rank, the same on all; otherwise empty.
  [[nodiscard]] std::vector<Survivor> survivors() const;
  /// A new communicator of `size` ranks, in which those of this one keep their numbers. Every old
  /// rank calls it at the same place among its calls, and at least one passes a new `id`. The new
  /// ranks join with `Communicator(size, rank, id)`. Unset options are inherited. This communicator
  /// stays usable, even if a new rank is late or dies, or the arguments differ.
  [[nodiscard]] Communicator grow(int size, const std::optional<UniqueId>& id = {},
                                  const Options& options = {});

  /// Registers a buffer for zero-copy access by GPU peers. It is optional and local. Peers use a
  /// registered buffer only if it has an `owner`, which keeps the memory from being freed. The
  /// library holds that until the last peer has unmapped the memory, and may drop it on any thread.
  [[nodiscard]] Registration register_buffer(ConstBuffer buffer,
                                             std::shared_ptr<const void> owner = {});
  /// From now on a GPU call that fails holds its stream, until `watcher` says otherwise, a call
  /// throws the failure, or the communicator is aborted or destroyed. Null undoes that. Any thread.
  void hold_failed_calls(const HoldWatcher& watcher) const;
  /// Throws InvalidArgumentError if a call would refuse this memory. Local.
  void check_buffer(ConstBuffer buffer);

  /// Finishes pending calls, and frees this communicator's GPU memory until `resume`. Meanwhile it
  /// refuses calls, and its graphs must not be launched; afterwards they work as before. Every rank
  /// calls both. In a group, they run as a set-up does.
  void suspend();
  /// If a rank's GPU has no room, all throw ResourceError and stay suspended.
  void resume();
  [[nodiscard]] bool is_suspended() const;
  /// What this rank has on its GPU while it is not suspended.
  [[nodiscard]] std::size_t gpu_memory_bytes() const;

  /// Changes how long this rank waits for late ones, in pending calls too. Any thread.
  void set_timeout(std::chrono::duration<double> timeout);
  /// Waits for every call made so far, non-blocking and GPU ones included; throws if one failed.
  void synchronize();
  /// This rank's first failure, which every later call throws too. Never waits.
  [[nodiscard]] std::optional<Error> error() const;
  /// The ranks that are known to have ended, failed or been cut off, ascending. Never waits.
  [[nodiscard]] std::vector<int> lost_ranks() const;
  /// Fails this rank's calls, blocked ones included, and the other ranks' calls that still need it.
  /// It takes no help from them.
  void abort();
  /// Finishes pending calls and frees everything, as the destructor does. Needs no peer.
  void destroy();

 private:
  friend class Accumulator;
  friend class Adapter;

  explicit Communicator(std::shared_ptr<comm::CommunicatorState> state);
  [[nodiscard]] comm::CommunicatorState& state() const;

  std::shared_ptr<comm::CommunicatorState> state_;
};

}  // namespace allfold
