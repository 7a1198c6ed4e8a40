// The latest calls, for PyTorch's flight recorder. Only PyTorch's own code can write to that, so
// allfold/torch/_flight_recorder.py adds these to its dumps.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <vector>

#include "group_identity.hpp"
#include "operation.hpp"

namespace allfold::pytorch {

struct RecordedGroup {
  GroupIdentity identity;
  /// How many messages have gone from one rank to another. The recorder's lock guards it.
  std::map<std::pair<int, int>, std::uint64_t> messages{};
};

/// How many of each kind a group has begun.
struct RecordedCounts {
  std::uint64_t collectives = 0;
  std::uint64_t messages = 0;
};

struct RecordedMessage {
  bool is_send = false;
  /// Negative until a receive from any source has found one.
  int peer = -1;
  /// Counts the messages from its source to its destination, so both ends give it the same.
  std::uint64_t number = 0;
};

/// For each tensor its type, its number of dimensions, and their sizes.
using RecordedTensors = c10::SmallVector<std::int64_t, 6>;

struct RecordedCall {
  std::uint64_t id = 0;
  std::shared_ptr<RecordedGroup> group;
  /// They include this call.
  RecordedCounts counts;
  std::optional<RecordedMessage> message;
  const char* backend = "";
  const char* name = "";
  RecordedTensors inputs;
  RecordedTensors outputs;
  std::int64_t time_created_ns = 0;
  Milliseconds timeout{};
  pthread_t thread{};
  /// Nothing tells when such a call completes.
  bool is_on_gpu = false;
  bool is_completed = false;
  bool is_withdrawn = false;
};

/// The entry of a call that is under way. If the call fails, the entry stays as it is.
class FlightRecord {
 public:
  FlightRecord() = default;
  /// It records nothing unless the recorder has been started.
  FlightRecord(const std::shared_ptr<RecordedGroup>& group, const TorchOperation& operation,
               RecordedCounts counts, Milliseconds timeout, bool is_on_gpu);

  /// Only a receive from any source takes notice.
  void set_source(int source) const;
  void complete() const;
  /// The call was refused, so the other ranks have not seen it.
  void withdraw() const;

 private:
  void change(c10::function_ref<void(RecordedCall&)> edit) const;

  std::optional<std::uint64_t> id_;
  bool lacks_source_ = false;
};

/// Call it before any group is made.
void start_flight_recorder(std::size_t capacity);
/// Oldest first.
std::vector<RecordedCall> recorded_calls();

}  // namespace allfold::pytorch
