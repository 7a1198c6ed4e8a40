#include "keyed/submission.hpp"

namespace allfold::keyed {
namespace {

constexpr std::size_t longest_buffer = std::size_t{1} << 47U;

bool is_left_out(const ConstBuffer& buffer) { return buffer.data == nullptr && buffer.count == 0; }

std::uintptr_t address_of(const ConstBuffer& buffer) {
  return reinterpret_cast<std::uintptr_t>(buffer.data);
}

/// Empty if the buffer is sound in itself.
std::string flaw_in(const ConstBuffer& buffer) {
  if (buffer.type > DataType::float64) return "has an unknown type";
  if (buffer.count == 0) return {};
  if (buffer.data == nullptr) return concat("is null, but has ", buffer.count, " elements");
  if (buffer.count > longest_buffer / size_of(buffer.type))
    return concat("has ", buffer.count, " elements, more than memory holds: the limit is 128 TiB");
  if ((address_of(buffer) & (size_of(buffer.type) - 1)) != 0)
    return concat("is not aligned for ", buffer.type);
  return {};
}

}  // namespace

const ResourceError& spare_error() {
  // Never destroyed: a manager may outlive any static.
  static const auto* error = new ResourceError("the manager ran out of memory");
  return *error;
}

KeyedSubmission::KeyedSubmission(KeyedKind kind, bool sends, const Manager::Collective& collective,
                                 const Manager::Participant& participant, const ReduceOp& reduction,
                                 Device default_device, Manager::Callback&& callback)
    // One byte more keeps a key that is too long apart from every valid one.
    : key(collective.key, 0, longest_key + 1),
      local{collective.local_size.value_or(collective.size), collective.wait_for_ready, nullptr},
      rank(participant.rank.value_or(unranked)),
      is_anonymous(!participant.rank),
      device(participant.device.value_or(default_device)),
      input(kind == KeyedKind::broadcast && !sends ? ConstBuffer{} : participant.input),
      output(participant.output),
      op(reduction) {
  if (collective.communicator_key)
    local.communicator_key = std::make_shared<UniqueId>(*collective.communicator_key);
  request = {.size = collective.size,
             .origin = rank,
             .sender = sends ? rank : nobody,
             .kind = kind,
             .op = op.op(),
             .on_gpu = device.is_cuda()};
  std::optional<Fault> fault = read(collective, participant.rank.has_value());
  if (!fault && rank != unranked) fault = check_buffers();
  if (!fault && device.is_cuda()) {
    try {
      mark = mark_end_of(participant.stream, device);
    } catch (const Error& error) {
      fault = refuse(error.what(), error.kind());
    }
  }
  if (fault) refusal = std::make_unique<Fault>(std::move(*fault));
  // Last, so that a constructor that throws has not taken it.
  on_done = std::move(callback);
}

KeyedSubmission::~KeyedSubmission() {
  if (!on_done) return;
  const Fault dropped = out_of_memory();
  finish(&dropped);
}

void KeyedSubmission::finish(const Fault* fault) noexcept {
  const Manager::Callback callback = std::exchange(on_done, nullptr);
  if (!callback) return;
  Manager::Outcome outcome{.rank = rank};
  try {
    if (fault != nullptr)
      outcome.error.emplace(fault->kind, concat("key \"", key, "\": ", fault->text), fault->ranks);
  } catch (const std::bad_alloc&) {
    outcome.error.emplace(spare_error());
  }
  try {
    callback(outcome);
  } catch (...) {
    // There is nobody to tell.
  }
}

Fault KeyedSubmission::refuse(const std::string& text, ErrorKind kind) const {
  if (rank < 0) return {kind, concat(request.kind, ": ", text)};
  return {kind, concat(request.kind, " of rank ", rank, ": ", text), {rank}};
}

std::optional<Fault> KeyedSubmission::read(const Manager::Collective& collective, bool is_ranked) {
  const int size = request.size;
  const auto out_of_range = [&](const char* what, int value) {
    return invalid(what, " ", value, " is out of range: the ranks are 0 to ", size - 1);
  };
  if (key.size() > longest_key) return invalid(key_is_too_long(collective.key));
  if (size < 1 || size > most_ranks)
    return invalid("the participant count is ", size, ", but must be from 1 to ", most_ranks);
  if (local.size < 1 || local.size > size)
    return invalid("the local participant count is ", local.size, ", but must be from 1 to ", size);
  if (is_ranked && (rank < 0 || rank >= size)) return out_of_range("rank", rank);
  if (local.size < size && (!local.communicator_key || !is_ranked)) {
    return invalid(local.size, " of ", size, " participants are local, so each needs a ",
                   is_ranked ? "communicator key" : "rank");
  }

  const bool sends = request.sender != nobody;
  if (request.kind == KeyedKind::reduce && !collective.root) return invalid("it needs a root");
  if (collective.root &&
      (request.kind == KeyedKind::reduce || request.kind == KeyedKind::broadcast)) {
    request.root = *collective.root;
    if (request.root < 0 || request.root >= size) return out_of_range("root", request.root);
  }
  if (sends && is_ranked) {
    if (request.root != nobody && request.root != rank)
      return refuse(concat("it sends, but has the source rank ", request.root),
                    ErrorKind::mismatch);
    request.root = rank;
  }
  request.root_origin = rank;

  const ConstBuffer leading = request.kind == KeyedKind::broadcast && !sends ? output : input;
  request.type = leading.type;
  request.count = leading.count / request.input_pieces();
  if (leading.count % request.input_pieces() != 0)
    return invalid("input has ", input.count, " elements, which do not divide among ", size);
  if (const std::string flaw = flaw_in(input); !flaw.empty()) return invalid("input ", flaw);
  if (reduces(request.kind) && !supports(request.type, request.op))
    return invalid("op is ", request.op, ", which is not defined on ", request.type);
  return std::nullopt;
}

std::optional<Fault> KeyedSubmission::check_buffers() {
  const bool sends = request.sender != nobody;
  if ((request.kind == KeyedKind::reduce && rank != request.root) ||
      (sends && is_left_out(output))) {
    output = {};
    return std::nullopt;
  }
  if (const std::string flaw = flaw_in(output); !flaw.empty()) return invalid("output ", flaw);
  if (output.count != request.count * request.output_pieces()) {
    return invalid("output has ", output.count, " elements, but needs ",
                   request.count * request.output_pieces());
  }
  if (output.type != request.type && !is_left_out(output))
    return invalid("output has type ", output.type, ", but input has type ", request.type);
  output.type = request.type;

  const std::uintptr_t in = address_of(input);
  const std::uintptr_t out = address_of(output);
  if (input.count == 0 || in + input.bytes() <= out || out + output.bytes() <= in)
    return std::nullopt;
  const std::size_t own_piece = rank * request.piece_bytes();
  if (in + (request.kind == KeyedKind::reduce_scatter ? own_piece : 0) ==
      out + (request.kind == KeyedKind::all_gather ? own_piece : 0))
    return std::nullopt;
  return invalid("input and output overlap, but not in place");
}

std::optional<Fault> KeyedSubmission::check_against(Communicator& comm) const {
  const char* subject = "input: ";
  try {
    comm.check_buffer(input);
    subject = "output: ";
    comm.check_buffer(output);
    if (op.op() != Op::premul_sum) return std::nullopt;
    subject = "";
    check_only([&] { comm.all_reduce(Buffer{nullptr, 0, request.type}, op); });
    return std::nullopt;
  } catch (const InvalidArgumentError& error) {
    return invalid(subject, error.what());
  }
}

std::vector<int> KeyUse::ranks() const {
  std::vector<int> all;
  all.reserve(submissions.size());
  for (const SubmissionPtr& submission : submissions) all.push_back(submission->rank);
  return all;
}

NodeLayout KeyUse::layout() const {
  NodeLayout layout{request.size, ranks(), {}};
  for (const SubmissionPtr& submission : submissions) layout.devices.push_back(submission->device);
  return layout;
}

bool KeyUse::has_layout(const NodeLayout& layout) const {
  if (request.size != layout.size || submissions.size() != layout.ranks.size()) return false;
  for (std::size_t i = 0; i < submissions.size(); ++i) {
    if (submissions[i]->rank != layout.ranks[i] || submissions[i]->device != layout.devices[i])
      return false;
  }
  return true;
}

void look_ahead(std::span<const UsePtr> uses, std::size_t index) {
  if (index + 6 < uses.size()) prefetch(uses[index + 6].get(), sizeof(KeyUse));
  if (index + 4 < uses.size()) prefetch(uses[index + 4]->submissions.data(), 1);
  if (index + 2 >= uses.size()) return;
  for (const SubmissionPtr& submission : uses[index + 2]->submissions)
    prefetch(submission.get(), sizeof(KeyedSubmission));
}

}  // namespace allfold::keyed
