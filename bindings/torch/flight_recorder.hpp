// The latest collectives, for PyTorch's flight recorder. Before 2.16 only PyTorch's own back ends
// can write to that, so allfold/torch/_flight_recorder.py adds these to its dumps.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "operation.hpp"

namespace allfold::pytorch {

struct RecordedGroup {
  /// Counts the groups of this process.
  std::uint64_t id;
  std::string name;
  std::string description;
};

/// For each tensor its type, its number of dimensions, and their sizes.
using RecordedTensors = c10::SmallVector<std::int64_t, 6>;

struct RecordedCall {
  std::uint64_t id = 0;
  std::shared_ptr<const RecordedGroup> group;
  std::uint64_t sequence_number = 0;
  const char* backend = "";
  const char* name = "";
  RecordedTensors inputs;
  RecordedTensors outputs;
  std::int64_t time_created_ns = 0;
  Milliseconds timeout{};
  pthread_t thread{};
  bool is_finished = false;
};

/// An entry that is not finished yet.
class FlightRecord {
 public:
  FlightRecord() = default;
  /// It records nothing unless the recorder has been started.
  FlightRecord(const std::shared_ptr<const RecordedGroup>& group, const TorchOperation& operation,
               Milliseconds timeout);

  void finish() const;

 private:
  std::optional<std::uint64_t> id_;
};

/// Call it before any group is made.
void start_flight_recorder(std::size_t capacity);
/// Oldest first.
std::vector<RecordedCall> recorded_calls();

}  // namespace allfold::pytorch
