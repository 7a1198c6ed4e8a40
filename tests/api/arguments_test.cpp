// A bad argument is refused by name and value, with nothing written and no harm done.
#include "support/exercises.hpp"
#include "support/ranks.hpp"

namespace allfold::test {
namespace {

using Counts = std::vector<std::size_t>;

/// Rank 0 of two, alone: a call that was not refused would time out.
class Arguments : public testing::Test {
 protected:
  template <class Call>
  void refused(Call call, const std::vector<std::string>& parts) {
    expect_error<InvalidArgumentError>(call, parts);
  }

  Buffer at(std::size_t offset, std::size_t count) { return {memory.data() + offset, count}; }

  void TearDown() override {
    EXPECT_EQ(memory, std::vector<float>(64, 7));
    in_parallel(2, [&](int rank) { exercise_all_reduce(comms[rank], {5}); });
  }

  std::vector<Communicator> comms = Communicator::create_all(2, cpu(10));
  Communicator& comm = comms[0];
  std::vector<float> memory = std::vector<float>(64, 7);
};

TEST_F(Arguments, Sizes) {
  refused([&] { comm.all_reduce(at(0, 10), at(32, 9), Op::sum); },
          {"all_reduce: recv has 9", "send has 10"});
  refused([&] { comm.reduce(at(0, 10), {}, Op::sum, 0); }, {"recv has 0"});
  refused([&] { comm.broadcast({}, at(0, 3), 0); }, {"send has 0"});
  refused([&] { comm.all_gather(at(0, 4), at(32, 9)); }, {"recv has 9", "needs 8"});
  refused([&] { comm.gather(at(0, 4), at(32, 4), 0); }, {"recv has 4", "needs 8"});
  refused([&] { comm.reduce_scatter(at(0, 9), at(32, 4), Op::sum); }, {"send has 9", "needs 8"});
  refused([&] { comm.scatter(at(0, 9), at(32, 4), 0); }, {"send has 9"});
  refused([&] { comm.all_to_all(at(0, 9), at(32, 9)); }, {"send has 9", "2 ranks"});
  refused([&] { comm.send(at(0, ~std::size_t{0}), 1); }, {"data has 18446744073709551615"});
}

TEST_F(Arguments, RootsAndPeers) {
  refused([&] { comm.broadcast(at(0, 1), 2); }, {"root is 2", "0 to 1"});
  refused([&] { comm.reduce(at(0, 1), at(1, 1), Op::sum, -1); }, {"root is -1"});
  refused([&] { comm.send(at(0, 1), 5); }, {"peer is 5"});
  refused([&] { comm.recv(at(0, 1), -3); }, {"peer is -3"});
  refused([&] { static_cast<void>(comm.split(-2, 0)); }, {"color is -2"});
  refused([&] { static_cast<void>(comm.shrink(std::array{2})); }, {"exclude holds 2"});
  refused([&] { static_cast<void>(comm.shrink(std::array{0})); }, {"exclude holds 0"});
}

TEST_F(Arguments, Addresses) {
  refused([&] { comm.all_reduce({nullptr, 3, DataType::float32}, Op::sum); }, {"send is null"});
  refused(
      [&] {
        comm.all_reduce({reinterpret_cast<char*>(memory.data()) + 1, 3, DataType::float32},
                        Op::sum);
      },
      {"send is at 0x", "not aligned for float32"});
}

TEST_F(Arguments, OverlapsThatAreNotInPlace) {
  refused([&] { comm.all_reduce(at(0, 8), at(1, 8), Op::sum); }, {"recv at 0x", "overlaps send"});
  refused([&] { comm.all_gather(at(1, 4), at(0, 8)); }, {"send at 0x", "overlaps recv"});
  refused([&] { comm.all_gather(at(4, 4), at(0, 8)); }, {"element 0 of recv"});
  refused([&] { comm.reduce_scatter(at(0, 8), at(4, 4), Op::sum); }, {"overlaps send"});
  refused([&] { comm.all_to_all(at(7, 8), at(0, 8)); }, {"overlaps send"});
}

TEST_F(Arguments, TypesAndOperators) {
  const Buffer whole{memory.data() + 32, 4, DataType::int32};
  refused([&] { comm.all_reduce(at(0, 4), whole, Op::sum); },
          {"recv has type int32", "send has type float32"});
  refused([&] { comm.all_reduce(at(0, 4), Op::bit_xor); }, {"op is bit_xor", "float32"});
  refused(
      [&] {
        comm.all_reduce({memory.data(), 4, DataType::boolean}, Op::avg);
      },
      {"op is avg", "bool"});
  refused([&] { comm.all_reduce(at(0, 4), Op::premul_sum); }, {"no scalar"});
  refused([&] { comm.all_reduce(whole, ReduceOp::premul_sum(0.5)); }, {"0.5", "int32"});
  refused([&] { comm.all_reduce(whole, ReduceOp::premul_sum_at(nullptr)); }, {"scalar is null"});
  refused([&] { comm.send({memory.data(), 1, static_cast<DataType>(99)}, 1); }, {"type 99"});
}

TEST_F(Arguments, UnevenPieces) {
  const Counts counts{3, 5};
  refused([&] { comm.all_gather(at(0, 3), at(32, 8), Pieces{Counts{3}}); },
          {"pieces has 1 counts", "2 ranks"});
  refused([&] { comm.all_gather(at(0, 3), at(32, 9), Pieces{counts}); },
          {"adds up to 8", "recv has 9"});
  refused([&] { comm.all_gather(at(0, 4), at(32, 8), Pieces{counts}); }, {"send has 4"});
  refused(
      [&] {
        comm.all_gather(at(0, 3), at(32, 8), {counts, Counts{0, 2}});
      },
      {"pieces has an overlap"});
  refused(
      [&] {
        comm.reduce_scatter(at(0, 8), {counts, Counts{0, 4}}, at(32, 3), Op::sum);
      },
      {"offset 4 for rank 1"});
  refused(
      [&] {
        comm.all_to_all(at(0, 8), {counts}, at(32, 8), {Counts{4, 4}});
      },
      {"send_pieces has 3", "recv_pieces has 4"});
  refused(
      [&] {
        comm.all_to_all(at(0, 8), {counts}, at(0, 8), {counts, Counts{5, 0}});
      },
      {"must equal"});
}

TEST_F(Arguments, SetUp) {
  const UniqueId id = UniqueId::generate_local();
  refused([&] { return Communicator(0, 0, id, cpu()); }, {"size is 0"});
  refused([&] { return Communicator(2, 2, id, cpu()); }, {"rank is 2"});
  refused([&] { return Communicator(2, 0, UniqueId{}, cpu()); }, {"unique id"});
  refused([&] { return Communicator(2, 0, id, cpu(-1)); }, {"timeout is -1"});
  refused(
      [&] {
        return Communicator(1, 0, id, {Device::cpu(), {}, Algorithm::two_shot, Protocol::ll});
      },
      {"two_shot", "ll"});
  refused([] { return Device::parse("tpu"); }, {"\"tpu\""});
  refused([] { return UniqueId::from_hex("12"); }, {"2 characters"});
  refused([] { return UniqueId::from_hex(std::string(256, 'g')); }, {"not hexadecimal"});
  EXPECT_EQ(UniqueId::from_hex(id.hex()), id);
}

TEST(CheckBuffer, RefusesWhatACallWould) {
  on_threads(1, [](Communicator& comm) {
    const std::vector<float> values(3);
    EXPECT_NO_THROW(comm.check_buffer(values));
    EXPECT_NO_THROW(comm.check_buffer({}));
    expect_error<InvalidArgumentError>(
        [&] {
          comm.check_buffer({nullptr, 3, DataType::float32});
        },
        {"check_buffer", "is null"});
  });
}

}  // namespace
}  // namespace allfold::test
