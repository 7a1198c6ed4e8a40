// What travels on gossip's links, over socket pairs and with no thread.
#include "health/gossip_log.hpp"

#include <gtest/gtest.h>
#include <sys/socket.h>

#include "health/gossip_thread.hpp"

namespace allfold::health {
namespace {

using Encoded = std::vector<std::byte>;
/// The messages of each frame.
using Frames = std::vector<std::vector<Encoded>>;

Encoded encoded(const GossipMessage& message) { return bootstrap::encode(message); }

Vote vote_of(int rank, std::uint32_t version) {
  Vote vote{};
  vote.rank = rank;
  vote.version = version;
  return vote;
}

class GossipLinks : public testing::Test {
 protected:
  struct IdleClient final : GossipClient {
    using GossipClient::GossipClient;
    bool step(GossipLock& /*lock*/) noexcept override { return false; }
  };

  /// Its neighbour is the next of `far_ends_`.
  GossipLink& add_link() {
    std::array<int, 2> ends{};
    EXPECT_EQ(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends.data()), 0);
    const auto connection_at = [](int end) {
      return bootstrap::Connection(Socket([=] { return end; }), false);
    };
    far_ends_.push_back(connection_at(ends[0]));
    connections_.emplace_back(connection_at(ends[1]), bootstrap::Hello{}, nullptr);
    GossipLink& link =
        links_.emplace_back(client_, connections_.back(), LinkRequest{1, {}, {}, 0, 1});
    log_.catch_up(link);
    return link;
  }

  Frames frames_at(int neighbour) {
    Frames frames;
    while (const auto frame = far_ends_[neighbour].receive_as<GossipFrame>()) {
      const auto* data = std::get_if<LinkData>(&*frame);
      if (data == nullptr) continue;
      frames.emplace_back();
      for (ByteReader in(data->messages); !in.unread().empty();)
        frames.back().push_back(in.get_list<Encoded>(bootstrap::max_message_bytes));
    }
    return frames;
  }

  IdleClient client_{UniqueId::generate_local(), 0, Seconds{10}};
  std::vector<bootstrap::Connection> far_ends_;
  std::list<GossipConnection> connections_;
  std::list<GossipLink> links_;
  GossipLog log_;
};

TEST_F(GossipLinks, CarryUpdatesInOneFrameButNotBackToWhereTheyCameFrom) {
  const GossipLink& source = add_link();
  add_link();
  const GossipMessage first = HostCut{0, 1};
  const GossipMessage second = vote_of(2, 1);
  EXPECT_FALSE(log_.note_arrival(encoded(first), source));
  log_.add(first);
  log_.add(second);
  EXPECT_TRUE(log_.note_arrival(encoded(first), source));
  log_.send_to_all(links_, 1);
  EXPECT_EQ(frames_at(0), (Frames{{encoded(second)}}));
  EXPECT_EQ(frames_at(1), (Frames{{encoded(first), encoded(second)}}));
  log_.add(second);
  EXPECT_FALSE(log_.has_unsent());
}

TEST_F(GossipLinks, ThatAreNewGetOnlyWhatStillMattersAndGetItOnce) {
  log_.add(vote_of(1, 1));
  log_.add(vote_of(2, 1));
  log_.add(ReportRequest{1}, true);
  log_.add(vote_of(1, 2));
  log_.send_to_all(links_, 1);
  log_.add(HostCut{0, 1});
  add_link();
  log_.send_to_all(links_, 1);
  EXPECT_EQ(frames_at(0),
            (Frames{{encoded(vote_of(2, 1)), encoded(vote_of(1, 2))}, {encoded(HostCut{0, 1})}}));
}

TEST_F(GossipLinks, EndAtAMessageThatIsCutShort) {
  GossipLink& link = add_link();
  const Encoded whole = encoded(HostCut{0, 1});
  LinkData data{1, {}};
  put_list(data.messages, whole, whole.size());
  put_list(data.messages, whole, whole.size());
  data.messages.pop_back();
  far_ends_[0].send_frame(bootstrap::encode(GossipFrame{data}));
  connections_.front().advance();
  EXPECT_TRUE(std::ranges::equal(link.receive().value_or(std::span<const std::byte>{}), whole));
  EXPECT_FALSE(link.receive());
  EXPECT_TRUE(link.is_drained());
}

TEST(Votes, TravelWithNoMoreOfTheirSetsThanTheyUse) {
  Vote vote = vote_of(1, 1);
  vote.members.set(63);
  EXPECT_LT(encoded(vote).size(), 100U);
  vote.successors.set(max_ranks - 1);
  const auto message = bootstrap::decode<GossipMessage>(encoded(vote));
  const Vote read = std::get<Vote>(message.value_or(Vote{}));
  EXPECT_EQ(read.members, vote.members);
  EXPECT_EQ(read.successors, vote.successors);
}

}  // namespace
}  // namespace allfold::health
