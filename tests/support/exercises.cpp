#include "support/exercises.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <memory>
#include <stdexcept>
#include <vector>

#include "support/ramp.hpp"
#include "util/text.hpp"

namespace allfold::test {
namespace {

using Word = std::uint32_t;
using Words = std::span<Word>;

constexpr Ramp poison{0xDEAD'BEEF};
constexpr std::size_t guard = 16;

/// One rank's buffers and expectations in one exercise.
class Trial {
 public:
  Trial(Communicator& comm, const Workload& workload)
      : rank(comm.rank()),
        size(comm.size()),
        root(static_cast<int>(workload.iteration % size)),
        count(workload.count),
        workload_(workload) {}

  Words poisoned(std::size_t length) {
    const std::size_t front = guard + (rank + workload_.iteration) % 4;
    const std::size_t all = front + length + guard;
    const bool allocated = workload_.memory == Memory::allocated ||
                           (workload_.memory == Memory::allocated_on_odd_ranks && rank % 2 == 1);
    Word* start = allocated
                      ? allocations_.emplace_back(allocate_array<Word>(all, Device::cpu())).get()
                      : arrays_.emplace_back(std::make_unique_for_overwrite<Word[]>(all)).get();
    poison.write({start, all});
    guards_.emplace_back(start, front);
    guards_.emplace_back(start + front + length, guard);
    return {start + front, length};
  }

  /// `part` itself if the exercise is in place, else a buffer as long.
  Words beside(Words part) { return workload_.in_place ? part : poisoned(part.size()); }

  /// Writes the elements of `owner`, or of this rank, from index `first` on.
  Words fill(Words words, std::size_t first, int owner) const {
    values(owner, first).write(words);
    return words;
  }
  Words fill(Words words, std::size_t first = 0) const { return fill(words, first, rank); }
  Words input(std::size_t length) { return fill(poisoned(length)); }

  void expect_from(int sender, Words words, std::size_t first = 0) const {
    expect(words, values(sender, first));
  }
  void expect_sum(Words words, std::size_t first = 0) const {
    const Word ranks = size * (size - 1) / 2;
    expect(words, {size * values(0, first).first + ranks * rank_step, size * index_step});
  }
  void expect_untouched(Words words) const { expect(words, poison); }
  void expect(Words words, const Ramp& expected) const {
    if (const std::size_t i = expected.matching(words); i < words.size())
      throw std::logic_error(concat("rank ", rank, ": element ", i, " of ", words.size(), " is ",
                                    words[i], ", not ", expected.at(i)));
    for (const Words fence : guards_) {
      if (poison.matching(fence) < fence.size()) throw std::logic_error("a guard was overwritten");
    }
  }

  /// The count that `from` has for `to`.
  [[nodiscard]] std::size_t uneven(int from, int to) const {
    const bool idle = size > 2 && (from == root || to == root);
    return idle
               ? 0
               : count * ((from + (workload_.in_place ? 1 : 2) * to + workload_.iteration) % 3) / 2;
  }
  [[nodiscard]] Words piece(Words whole, int index) const {
    return whole.subspan(index * count, count);
  }

  const int rank;
  const int size;
  const int root;
  const std::size_t count;

 private:
  static constexpr Word rank_step = 0x0100'0193;
  static constexpr Word index_step = 0x9E37'79B1;

  /// `owner`'s elements from index `first` on.
  [[nodiscard]] Ramp values(int owner, std::size_t first) const {
    return {owner * rank_step + static_cast<Word>(first) * index_step + workload_.iteration * 7919,
            index_step};
  }

  Workload workload_;
  std::vector<std::unique_ptr<Word[]>> arrays_;
  std::vector<Allocation<Word>> allocations_;
  std::vector<Words> guards_;
};

/// Uneven pieces in falling order of rank, with a gap after each.
struct Layout {
  template <class CountOf>
  Layout(int size, std::size_t gap, CountOf count_of) : counts(size), offsets(size) {
    for (int rank = size - 1; rank >= 0; --rank) {
      counts[rank] = count_of(rank);
      offsets[rank] = total;
      total += counts[rank] + gap;
    }
  }

  [[nodiscard]] Pieces pieces() const { return {counts, offsets}; }
  [[nodiscard]] Words piece(Words whole, int rank) const {
    return whole.subspan(offsets[rank], counts[rank]);
  }

  std::vector<std::size_t> counts;
  std::vector<std::size_t> offsets;
  std::size_t total = 0;
};

/// The ranks agree on the counts, and not on the offsets.
Layout shared_counts(const Trial& trial) {
  return {trial.size, static_cast<std::size_t>(trial.rank % 3),
          [&](int rank) { return trial.count * ((rank + trial.root + 2) % 3) / 2; }};
}

void reduce(Communicator& comm, const Workload& workload) {
  Trial trial(comm, workload);
  const Words send = trial.input(trial.count);
  const Words recv = trial.beside(send);
  comm.reduce(send, recv, Op::sum, trial.root);
  if (trial.rank == trial.root) return trial.expect_sum(recv);
  trial.expect_from(trial.rank, send);
  if (!workload.in_place) trial.expect_untouched(recv);
}

void reduce_scatter(Communicator& comm, const Workload& workload) {
  Trial trial(comm, workload);
  const Words send = trial.input(trial.size * trial.count);
  const Words recv = trial.beside(trial.piece(send, trial.rank));
  comm.reduce_scatter(send, recv, Op::sum);
  trial.expect_sum(recv, trial.rank * trial.count);
}

void uneven_reduce_scatter(Communicator& comm, const Workload& workload) {
  Trial trial(comm, workload);
  const Layout layout = shared_counts(trial);
  const Words send = trial.poisoned(layout.total);
  for (int to = 0; to < trial.size; ++to) trial.fill(layout.piece(send, to), to * trial.count);
  const Words recv = trial.beside(layout.piece(send, trial.rank));
  comm.reduce_scatter(send, layout.pieces(), recv, Op::sum);
  trial.expect_sum(recv, trial.rank * trial.count);
}

/// Some ranks have no part. The next rank then has that input as its second part.
std::vector<int> dealing_of(const Trial& trial) {
  std::vector<int> counts(trial.size, 1);
  for (int rank = trial.root % 2; rank + 1 < trial.size; rank += 3) {
    counts[rank] = 0;
    counts[rank + 1] = 2;
  }
  return counts;
}

void uneven_reduce_scatter_of_parts(Communicator& comm, const Workload& workload) {
  Trial trial(comm, workload);
  const Layout layout = shared_counts(trial);
  const std::vector<int> counts = dealing_of(trial);
  const int own = counts[trial.rank];
  const Words send = trial.poisoned(own * layout.total);
  for (int part = 0; part < own; ++part) {
    for (int to = 0; to < trial.size; ++to) {
      const Words piece = layout.piece(send.subspan(part * layout.total), to);
      trial.fill(piece, to * trial.count, trial.rank - part);
    }
  }
  const Words recv = own == 0 ? trial.poisoned(layout.counts[trial.rank])
                              : trial.beside(layout.piece(send, trial.rank));
  comm.reduce_scatter(send, Parts{counts}, layout.pieces(), recv, Op::sum);
  trial.expect_sum(recv, trial.rank * trial.count);
}

void accumulate(Communicator& comm, const Workload& workload) {
  Trial trial(comm, workload);
  const std::vector<int> counts = dealing_of(trial);
  Accumulator accumulator(comm, Parts{counts}, trial.count, DataType::uint32, Op::sum);
  const Words buffer = trial.poisoned(trial.count);
  for (int part = 0; part < counts[trial.rank]; ++part)
    accumulator.add(trial.fill(buffer, 0, trial.rank - part));
  accumulator.all_reduce(buffer);
  trial.expect_sum(buffer);
}

void all_gather(Communicator& comm, const Workload& workload) {
  Trial trial(comm, workload);
  const Words recv = trial.poisoned(trial.size * trial.count);
  comm.all_gather(trial.fill(trial.beside(trial.piece(recv, trial.rank))), recv);
  for (int from = 0; from < trial.size; ++from) trial.expect_from(from, trial.piece(recv, from));
}

void uneven_all_gather(Communicator& comm, const Workload& workload) {
  Trial trial(comm, workload);
  const Layout layout = shared_counts(trial);
  const Words recv = trial.poisoned(layout.total);
  comm.all_gather(trial.fill(trial.beside(layout.piece(recv, trial.rank))), recv, layout.pieces());
  for (int from = 0; from < trial.size; ++from) {
    trial.expect_from(from, layout.piece(recv, from));
    trial.expect_untouched(
        recv.subspan(layout.offsets[from] + layout.counts[from], trial.rank % 3));
  }
}

void gather(Communicator& comm, const Workload& workload) {
  Trial trial(comm, workload);
  if (trial.rank != trial.root) return comm.gather(trial.input(trial.count), {}, trial.root);
  const Words recv = trial.poisoned(trial.size * trial.count);
  comm.gather(trial.fill(trial.beside(trial.piece(recv, trial.rank))), recv, trial.root);
  for (int from = 0; from < trial.size; ++from) trial.expect_from(from, trial.piece(recv, from));
}

void scatter(Communicator& comm, const Workload& workload) {
  Trial trial(comm, workload);
  const bool is_root = trial.rank == trial.root;
  const Words send = is_root ? trial.input(trial.size * trial.count) : Words{};
  const Words recv =
      is_root ? trial.beside(trial.piece(send, trial.rank)) : trial.poisoned(trial.count);
  comm.scatter(send, recv, trial.root);
  trial.expect_from(trial.root, recv, trial.rank * trial.count);
}

void broadcast(Communicator& comm, const Workload& workload) {
  Trial trial(comm, workload);
  const Words send = trial.input(trial.count);
  const Words recv = trial.beside(send);
  comm.broadcast(send, recv, trial.root);
  trial.expect_from(trial.root, recv);
}

void all_to_all(Communicator& comm, const Workload& workload) {
  Trial trial(comm, workload);
  const Words send = trial.input(trial.size * trial.count);
  const Words recv = trial.beside(send);
  comm.all_to_all(send, recv);
  for (int from = 0; from < trial.size; ++from)
    trial.expect_from(from, trial.piece(recv, from), trial.rank * trial.count);
}

void uneven_all_to_all(Communicator& comm, const Workload& workload) {
  Trial trial(comm, workload);
  const Layout out(trial.size, 1, [&](int to) { return trial.uneven(trial.rank, to); });
  const Layout in(trial.size, 1, [&](int from) { return trial.uneven(from, trial.rank); });
  const Words send = trial.poisoned(out.total);
  for (int to = 0; to < trial.size; ++to) trial.fill(out.piece(send, to), to * trial.count);
  const Words recv = workload.in_place ? send : trial.poisoned(in.total);
  comm.all_to_all(send, out.pieces(), recv, in.pieces());
  for (int from = 0; from < trial.size; ++from) {
    trial.expect_from(from, in.piece(recv, from), trial.rank * trial.count);
    trial.expect_untouched(recv.subspan(in.offsets[from] + in.counts[from], 1));
  }
}

void barrier(Communicator& comm, const Workload& /*workload*/) { comm.barrier(); }

void ring(Communicator& comm, const Workload& workload) {
  Trial trial(comm, workload);
  const Words send = trial.input(trial.count);
  const Words recv = trial.poisoned(trial.count);
  const int before = (trial.rank + trial.size - 1) % trial.size;
  group([&] {
    comm.recv(recv, before);
    comm.send(send, (trial.rank + 1) % trial.size);
  });
  trial.expect_from(before, recv);
}

}  // namespace

void exercise_all_reduce(Communicator& comm, const Workload& workload) {
  Trial trial(comm, workload);
  const Words send = trial.input(trial.count);
  const Words recv = trial.beside(send);
  comm.all_reduce(send, recv, Op::sum);
  trial.expect_sum(recv);
}

// Each row's sum and residual add up to one power of two, or its negative, in every element. So
// the output is the weight, with that sign.
void exercise_rms_norm(Communicator& comm, const Workload& workload) {
  Trial trial(comm, workload);
  const std::size_t length = std::clamp<std::size_t>(trial.count / 7, 1, 1000);
  const std::size_t rows = trial.count / length;
  const Words send = trial.poisoned(rows * length);
  const Words recv = trial.beside(send);
  const Words residual = trial.poisoned(send.size());
  const Words weight = trial.poisoned(length);
  const auto floats = [](Words words) {
    return Buffer{words.data(), words.size(), DataType::float32};
  };
  const auto from = [](float first, Word step) { return Ramp{std::bit_cast<Word>(first), step}; };
  const auto total = [&](std::size_t row) {
    const std::size_t turn = row + workload.iteration;
    return static_cast<float>((turn % 2 == 0 ? 1 : -1) * (1 << turn % 13));
  };
  const int ranks_sum = trial.size * (trial.size + 1) / 2;
  from(1, 1).write(weight);
  for (std::size_t row = 0; row < rows; ++row) {
    const auto unit = static_cast<float>(1 + (row + workload.iteration) % 11);
    from(unit * (trial.rank + 1), 0).write(send.subspan(row * length, length));
    from(total(row) - unit * ranks_sum, 0).write(residual.subspan(row * length, length));
  }
  comm.all_reduce_rms_norm(floats(send), floats(recv),
                           {.weight = floats(weight), .eps = 0, .residual = floats(residual)});
  for (std::size_t row = 0; row < rows; ++row) {
    trial.expect(residual.subspan(row * length, length), from(total(row), 0));
    trial.expect(recv.subspan(row * length, length), from(total(row) < 0 ? -1 : 1, 1));
  }
}

std::span<const Exercise> exercises() {
  static constexpr std::array all{
      Exercise{"all_reduce", exercise_all_reduce},
      Exercise{"all_reduce_rms_norm", exercise_rms_norm},
      Exercise{"reduce", reduce},
      Exercise{"reduce_scatter", reduce_scatter},
      Exercise{"uneven_reduce_scatter", uneven_reduce_scatter},
      Exercise{"uneven_reduce_scatter_of_parts", uneven_reduce_scatter_of_parts},
      Exercise{"accumulate", accumulate},
      Exercise{"all_gather", all_gather},
      Exercise{"uneven_all_gather", uneven_all_gather},
      Exercise{"gather", gather},
      Exercise{"scatter", scatter},
      Exercise{"broadcast", broadcast},
      Exercise{"all_to_all", all_to_all},
      Exercise{"uneven_all_to_all", uneven_all_to_all},
      Exercise{"barrier", barrier},
      Exercise{"ring", ring},
  };
  return all;
}

void exercise_everything(Communicator& comm, const Workload& workload) {
  for (const auto& [name, run] : exercises()) {
    try {
      run(comm, workload);
    } catch (const std::logic_error& error) {
      throw std::logic_error(concat(name, " of ", workload.count,
                                    workload.in_place ? " in place: " : ": ", error.what()));
    }
  }
}

}  // namespace allfold::test
