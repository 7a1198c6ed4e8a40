#include "bootstrap/messages.hpp"

#include <algorithm>
#include <cstring>
#include <string_view>
#include <type_traits>

namespace allfold::bootstrap {
namespace {

// A message is its index in `Message`, in one byte, and then its body.
using Bytes = std::span<const std::byte>;

/// Followed by the ranks, then the text.
struct FailureHead {
  std::uint32_t kind;
  std::uint32_t ranks;
  std::uint64_t call;
};

static_assert(1 + sizeof(int) + sizeof(FailureHead) + max_ranks * sizeof(int) +
                  health::FailureReport::max_message_bytes <=
              max_message_bytes);

template <class T>
void put(std::vector<std::byte>& out, std::span<const T> values) {
  const Bytes bytes = std::as_bytes(values);
  out.insert(out.end(), bytes.begin(), bytes.end());
}

template <class Body>
void put_body(std::vector<std::byte>& out, const Body& body) {
  static_assert(std::is_trivially_copyable_v<Body>);
  put<Body>(out, {&body, 1});
}

void put_body(std::vector<std::byte>& out, const Data& data) { put<std::byte>(out, data.bytes); }

void put_body(std::vector<std::byte>& out, const Failure& failure) {
  const Error& error = failure.error;
  put_body(out, FailureHead{static_cast<std::uint32_t>(error.kind()),
                            static_cast<std::uint32_t>(error.ranks().size()), error.call()});
  put<int>(out, error.ranks());
  put<char>(out,
            std::string_view{error.what()}.substr(0, health::FailureReport::max_message_bytes));
}

void put_body(std::vector<std::byte>& out, const Report& report) {
  put_body(out, report.head);
  put<health::PostedCall>(out, report.calls);
  put<int>(out, report.awaited);
}

void put_body(std::vector<std::byte>& out, const RankFailed& failed) {
  put_body(out, failed.rank);
  put_body(out, Failure{failed.error});
}

void put_body(std::vector<std::byte>& out, const Finished& finished) {
  put_body(out, finished.head);
  put<Finished::Sends>(out, finished.sends);
}

void put_body(std::vector<std::byte>& out, const Late& late) { put<int>(out, late.ranks); }

template <class T>
std::optional<T> take(Bytes& bytes) {
  if (bytes.size() < sizeof(T)) return std::nullopt;
  T value;
  std::memcpy(static_cast<void*>(&value), bytes.data(), sizeof(T));
  bytes = bytes.subspan(sizeof(T));
  return value;
}

template <class Body>
std::optional<Message> decode_fixed(Bytes bytes) {
  if (bytes.size() != sizeof(Body)) return std::nullopt;
  return *take<Body>(bytes);
}

std::optional<Message> decode_data(Bytes bytes) {
  if (bytes.size() > max_data_bytes) return std::nullopt;
  return Data{{bytes.begin(), bytes.end()}};
}

std::optional<Message> decode_failure(Bytes bytes) {
  const auto head = take<FailureHead>(bytes);
  if (!head || !health::is_error_kind(head->kind) || head->ranks > max_ranks) return std::nullopt;
  std::vector<int> ranks;
  while (ranks.size() < head->ranks) {
    ranks.push_back(take<int>(bytes).value_or(-1));
    if (ranks.back() < 0 || ranks.back() >= max_ranks) return std::nullopt;
  }
  const std::string text(reinterpret_cast<const char*>(bytes.data()), bytes.size());
  if (text.size() > health::FailureReport::max_message_bytes || text.find('\0') != text.npos)
    return std::nullopt;
  return Failure{Error{static_cast<ErrorKind>(head->kind), text, std::move(ranks), head->call}};
}

/// All of `bytes`, as a list of ranks.
std::optional<std::vector<int>> take_ranks(Bytes bytes) {
  std::vector<int> ranks;
  while (!bytes.empty()) {
    const int rank = take<int>(bytes).value_or(-1);
    if (rank < 0 || rank >= max_ranks || ranks.size() == max_ranks) return std::nullopt;
    ranks.push_back(rank);
  }
  return ranks;
}

std::optional<Message> decode_late(Bytes bytes) {
  auto ranks = take_ranks(bytes);
  if (!ranks) return std::nullopt;
  return Late{std::move(*ranks)};
}

std::optional<Message> decode_report(Bytes bytes) {
  const auto head = take<Report::Head>(bytes);
  if (!head || head->calls > health::History::length) return std::nullopt;
  Report report{*head, {}, {}};
  while (report.calls.size() < head->calls) {
    const auto call = take<health::PostedCall>(bytes);
    if (!call) return std::nullopt;
    report.calls.push_back(*call);
  }
  auto awaited = take_ranks(bytes);
  if (!awaited) return std::nullopt;
  report.awaited = std::move(*awaited);
  return report;
}

std::optional<Message> decode_rank_failed(Bytes bytes) {
  const auto rank = take<std::int32_t>(bytes);
  const auto failure = decode_failure(bytes);
  if (!rank || !failure) return std::nullopt;
  return RankFailed{*rank, std::get<Failure>(*failure).error};
}

std::optional<Message> decode_finished(Bytes bytes) {
  const auto head = take<Finished::Head>(bytes);
  if (!head || bytes.size() > max_ranks * sizeof(Finished::Sends)) return std::nullopt;
  Finished finished{*head, {}};
  while (const auto sends = take<Finished::Sends>(bytes)) finished.sends.push_back(*sends);
  return bytes.empty() ? std::optional<Message>{finished} : std::nullopt;
}

}  // namespace

std::vector<std::byte> encode(const Message& message) {
  std::vector<std::byte> out{static_cast<std::byte>(message.index())};
  std::visit([&](const auto& body) { put_body(out, body); }, message);
  return out;
}

std::optional<Message> decode(std::span<const std::byte> bytes) {
  static constexpr std::array decoders{decode_fixed<Challenge>,
                                       decode_fixed<Hello>,
                                       decode_fixed<Admission>,
                                       decode_data,
                                       decode_fixed<Overdue>,
                                       decode_failure,
                                       decode_fixed<Knock>,
                                       decode_fixed<Spread>,
                                       decode_fixed<Gone>,
                                       decode_fixed<Survey>,
                                       decode_report,
                                       decode_fixed<Noted>,
                                       decode_fixed<health::Vote>,
                                       decode_rank_failed,
                                       decode_finished,
                                       decode_fixed<Begun>,
                                       decode_fixed<Cut>,
                                       decode_late};
  static_assert(decoders.size() == std::variant_size_v<Message>);
  const auto index = take<std::uint8_t>(bytes);
  if (!index || *index >= decoders.size()) return std::nullopt;
  return decoders[*index](bytes);
}

}  // namespace allfold::bootstrap
