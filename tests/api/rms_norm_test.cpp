// What only the C++ form of the all-reduce with RMSNorm can be given, and its ways of running.
#include <cfenv>
#include <cmath>

#include "support/exercises.hpp"
#include "support/ranks.hpp"

namespace allfold::test {
namespace {

TEST(FusedCall, RefusesEveryOverlapWithABufferThatItWrites) {
  const std::array names{"recv", "residual", "row_scales", "send", "weight", "scale"};
  constexpr std::size_t written = 3;
  auto comms = Communicator::create_all(2, cpu(10));
  std::vector<float> memory(200, 7);
  for (std::size_t one = 0; one < written; ++one) {
    for (std::size_t other = one + 1; other < names.size(); ++other) {
      const bool has_scale = other == 5;
      if (has_scale && one == 2) continue;
      // Two rows of 8. The other buffer starts where this one does, or in its last float.
      for (const std::size_t into : {std::size_t{0}, std::array<std::size_t, 3>{3, 15, 1}[one]}) {
        const auto start = [&](std::size_t index) {
          return memory.data() + (index == other ? 32 * one + into : 32 * index);
        };
        RmsNorm norm{.weight = {start(4), 8}, .residual = Buffer{start(1), 16}};
        if (has_scale) norm.scale = ConstBuffer{start(5), 1};
        if (!has_scale) norm.row_scales = Buffer{start(2), 2};
        expect_error<InvalidArgumentError>(
            [&] {
              comms[0].all_reduce_rms_norm({start(3), 16}, {start(0), 16, DataType::float8_e4m3},
                                           norm);
            },
            {std::string{names[one]} + " at 0x", std::string{"overlaps "} + names[other] + " at"});
      }
    }
  }
  EXPECT_EQ(memory, std::vector<float>(200, 7));
  in_parallel(2, [&](int rank) { exercise_rms_norm(comms[rank], {5}); });
}

TEST(FusedCall, RefusesNullAndMisalignedBuffers) {
  Communicator comm = std::move(Communicator::create_all(1, cpu())[0]);
  std::vector<float> data(8);
  std::vector<float> weight(4);
  std::vector<Float8E4M3> output(8);
  std::vector<float> spare(9);
  const auto refused = [&](const RmsNorm& norm, const std::vector<std::string>& parts) {
    expect_error<InvalidArgumentError>([&] { comm.all_reduce_rms_norm(data, output, norm); },
                                       parts);
  };
  refused({.scale = 1.0}, {"all_reduce_rms_norm: weight has 0 elements"});
  refused({.weight = weight, .residual = Buffer{}, .scale = 1.0}, {"residual has 0", "needs 8"});
  void* const odd = reinterpret_cast<std::byte*>(spare.data()) + 2;
  for (void* const address : {odd, static_cast<void*>(nullptr)}) {
    const std::string flaw = address == nullptr ? "is null" : "not aligned";
    const auto floats = [&](std::size_t count) {
      return Buffer{address, count, DataType::float32};
    };
    refused({.weight = floats(4), .scale = 1.0}, {"weight is", flaw});
    refused({.weight = weight, .residual = floats(8), .scale = 1.0}, {"residual is", flaw});
    refused({.weight = weight, .scale = ConstBuffer{floats(1)}}, {"scale is", flaw});
    refused({.weight = weight, .row_scales = floats(2)}, {"row_scales is", flaw});
  }
}

TEST(FusedCall, TakesEmptyBracesForNoRowsAndLetsInputsOverlap) {
  on_threads(2, [](Communicator& comm) {
    const std::vector<float> row{1, -1, 1, -1};
    comm.all_reduce_rms_norm({}, {}, {.weight = row, .residual = Buffer{}, .row_scales = Buffer{}});
    std::vector<float> output(4);
    comm.all_reduce_rms_norm(row, output, {.weight = row, .eps = 0});
    EXPECT_EQ(output, std::vector<float>(4, 1));
  });
}

TEST(FusedCall, RanksAgreeWhateverTheirRoundingModeAndTheSignOfZero) {
  on_threads(2, [](Communicator& comm) {
    std::vector<float> data(4, 1);
    const std::vector<float> weight(4, -0.0F);
    const double zero = comm.rank() == 0 ? 0.0 : -0.0;
    comm.all_reduce_rms_norm(data, data, {.weight = weight, .eps = zero, .weight_offset = zero});
    EXPECT_FALSE(std::signbit(data[0]));
    std::fesetround(comm.rank() == 0 ? FE_UPWARD : FE_DOWNWARD);
    comm.all_reduce_rms_norm(data, data, {.weight = weight, .eps = 1e-6, .weight_offset = 0.1});
  });
}

TEST(FusedCall, RunsInGroupsAndInTheBackgroundAfterItsArgumentsAreGone) {
  for (const std::size_t rows : {1, 3000}) {
    auto comms = Communicator::create_all(2, cpu());
    const std::vector<float> weight(64, 3);
    std::array data{std::vector<float>(rows * 64, 1), std::vector<float>(rows * 64, 1)};
    std::array residuals{std::vector<float>(rows * 64, 2), std::vector<float>(rows * 64, 2)};
    const auto layer = [&](int rank) {
      comms[rank].all_reduce_rms_norm(data[rank], data[rank],
                                      {.weight = weight, .eps = 0, .residual = residuals[rank]});
    };
    // The output becomes 3, so the next sum is 6.
    group([&] {
      layer(0);
      layer(1);
    });
    for (auto& residual : residuals) std::ranges::fill(residual, -22);
    const Request request = async([&] { layer(0); });
    layer(1);
    request.wait();
    for (int rank = 0; rank < 2; ++rank) {
      EXPECT_EQ(residuals[rank], std::vector<float>(rows * 64, -16));
      EXPECT_EQ(data[rank], std::vector<float>(rows * 64, -3));
    }
  }
}

}  // namespace
}  // namespace allfold::test
