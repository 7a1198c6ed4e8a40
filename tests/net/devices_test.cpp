// The variables that choose interfaces and RDMA devices, and the addresses in an id.
#include "bootstrap/devices.hpp"

#include <unistd.h>

#include <deque>
#include <filesystem>
#include <map>

#include "support/ranks.hpp"

namespace allfold::test {
namespace {

using Variables = std::map<std::string, const char*>;

Settings settings_with(const Variables& variables) {
  std::deque<ScopedVariable> scope;
  for (const auto& [name, value] : variables) scope.emplace_back(name.c_str(), value);
  return read_settings();
}

/// In a process of its own, since each prints a warning only once.
void expect_warning(const std::function<void()>& call, const std::vector<std::string>& parts) {
  Child process([&] {
    testing::internal::CaptureStderr();
    call();
    expect_mentions(testing::internal::GetCapturedStderr(), parts);
  });
  EXPECT_EQ(process.join(), 0);
}

bootstrap::Address address(const std::string& text) { return bootstrap::resolve(text, true).at(0); }

bootstrap::AllowedInterfaces allowed_by(const Variables& variables,
                                        bootstrap::StandIns stand_ins = {}) {
  return bootstrap::allowed_interfaces(settings_with(variables),
                                       {{"eth10", address("10.0.10.1")},
                                        {"eth1", address("10.0.1.1")},
                                        {"enP1s0", address("10.0.2.1")},
                                        {"ib0", address("fd00::1")},
                                        {"docker0", address("172.17.0.1")},
                                        {"lo", bootstrap::loopback}},
                                       stand_ins);
}

std::string names_allowed_by(const Variables& variables, bootstrap::StandIns stand_ins = {}) {
  std::string names;
  for (const bootstrap::Interface& each : allowed_by(variables, stand_ins).interfaces)
    names += (names.empty() ? "" : " ") + each.name;
  return names;
}

TEST(Interfaces, FollowNcclsListHoweverItIsTyped) {
  const std::vector<std::array<const char*, 2>> cases{
      {"eth", "eth10 eth1"},
      {"eth1", "eth1 eth10"},
      {"=eth1", "eth1"},
      {"=ib0,eth1", "ib0 eth1"},
      {"=ib0,=eth1", "ib0 eth1"},
      {"lo,ib", "ib0 lo"},
      {"^docker,lo,e", "ib0"},
      {"^docker,^lo,^e", "ib0"},
      {"^=eth1,docker,lo", "eth10 enP1s0 ib0 docker0"},
      {"eth,^eth10", "eth1"},
      {" \"ib0, enP1s0,\"\r\n", "ib0 enP1s0"},
      {"", "eth10 eth1 enP1s0 ib0 docker0 lo"}};
  for (const auto& [list, names] : cases)
    EXPECT_EQ(names_allowed_by({{"NCCL_SOCKET_IFNAME", list}}), names) << list;
}

TEST(Interfaces, AreChosenByOurVariableThenNcclsThenGloos) {
  Variables variables{{"GLOO_SOCKET_IFNAME", "eth1,ib0"}};
  EXPECT_EQ(names_allowed_by(variables), "eth1 ib0");
  variables["NCCL_SOCKET_IFNAME"] = "bond";
  EXPECT_EQ(names_allowed_by(variables), "eth1 ib0");
  variables["NCCL_SOCKET_IFNAME"] = "en";
  EXPECT_EQ(names_allowed_by(variables), "enP1s0");
  variables["ALLFOLD_INTERFACE"] = "eth1";
  EXPECT_EQ(names_allowed_by(variables), "eth1");
}

TEST(Interfaces, AreNotRuledOutByTheVariableOfAnotherLibrary) {
  constexpr bootstrap::StandIns none{};
  constexpr bootstrap::StandIns nccl{.nccl = true};
  constexpr bootstrap::StandIns gloo{.gloo = true};
  constexpr bootstrap::StandIns both{true, true};
  const char* all = "eth10 eth1 enP1s0 ib0 docker0 lo";
  const char* ib_first = "ib0 eth10 eth1 enP1s0 docker0 lo";
  // NCCL's variable, Gloo's, and the result.
  const std::vector<std::tuple<bootstrap::StandIns, const char*, const char*, const char*>> cases{
      {nccl, "", "lo", all},     {nccl, "", "bond0", all},     {nccl, "", "ib0", ib_first},
      {nccl, "lo", "", "lo"},    {nccl, "ib", "eth1", "ib0"},  {nccl, "lo", "eth1", "eth1"},
      {gloo, "lo", "", all},     {gloo, "bond", "", all},      {gloo, "ib", "", ib_first},
      {gloo, "", "lo", "lo"},    {gloo, "ib", "eth1", "eth1"}, {gloo, "bond", "lo", "lo"},
      {none, "lo", "", "lo"},    {none, "", "lo", "lo"},       {none, "lo", "eth1", "eth1"},
      {none, "ib", "lo", "ib0"}, {both, "", "lo", all},        {both, "ib", "lo", ib_first},
      {both, "lo", "lo", "lo"}};
  for (const auto& [stand_ins, nccls, gloos, names] : cases) {
    SCOPED_TRACE(testing::Message() << stand_ins.nccl << stand_ins.gloo << nccls << "," << gloos);
    const Variables variables{{"NCCL_SOCKET_IFNAME", nccls}, {"GLOO_SOCKET_IFNAME", gloos}};
    EXPECT_EQ(names_allowed_by(variables, stand_ins), names);
    EXPECT_EQ(allowed_by(variables, stand_ins).problem, "");
  }
  EXPECT_EQ(names_allowed_by({{"NCCL_SOCKET_FAMILY", "AF_INET6"}}, gloo), all);
  EXPECT_EQ(names_allowed_by({{"GLOO_SOCKET_IFNAME", "ib0"}, {"ALLFOLD_INTERFACE", "lo"}}, gloo),
            "lo");
}

TEST(Interfaces, OfTheOtherFamilyAreLeftOut) {
  EXPECT_EQ(names_allowed_by({{"NCCL_SOCKET_FAMILY", "AF_INET6"}}), "ib0");
  EXPECT_EQ(names_allowed_by({{"NCCL_SOCKET_FAMILY", "af_inet"}, {"NCCL_SOCKET_IFNAME", "ib,en"}}),
            "enP1s0");
  EXPECT_EQ(names_allowed_by({{"NCCL_SOCKET_FAMILY", "AF_INET"}, {"ALLFOLD_INTERFACE", "ib0"}}),
            "ib0");
  expect_mentions(
      allowed_by({{"NCCL_SOCKET_FAMILY", "AF_INET"}, {"NCCL_SOCKET_IFNAME", "ib"}}).problem,
      {"NCCL_SOCKET_IFNAME=ib with NCCL_SOCKET_FAMILY=AF_INET leaves no", "ib0 (fd00::1)"});
}

TEST(RdmaDevices, FollowNcclsVariables) {
  namespace fs = std::filesystem;
  const fs::path folder = testing::TempDir() + "allfold-rdma-" + std::to_string(getpid());
  for (const char* port : {"mlx5_1/ports/1", "mlx5_1/ports/2", "mlx5_10/ports/1", "irdma0/ports/1"})
    fs::create_directories(folder / port);
  const auto allowed = [&](const char* name, const char* value) {
    std::string devices;
    for (const std::string& each :
         bootstrap::allowed_rdma_devices(settings_with({{name, value}}), folder))
      devices += (devices.empty() ? "" : " ") + each;
    return devices;
  };
  EXPECT_EQ(allowed("NCCL_IB_HCA", "mlx5_1"), "mlx5_10:1 mlx5_1:1 mlx5_1:2");
  EXPECT_EQ(allowed("NCCL_IB_HCA", "=mlx5_1:2,irdma0:1"), "irdma0:1 mlx5_1:2");
  EXPECT_EQ(allowed("NCCL_IB_HCA", "=mlx5_1::0:1"), "mlx5_1:1 mlx5_1:2");
  EXPECT_EQ(allowed("NCCL_IB_HCA", "^=mlx5_1"), "irdma0:1 mlx5_10:1");
  EXPECT_EQ(allowed("NCCL_IB_DISABLE", "0"), "irdma0:1 mlx5_10:1 mlx5_1:1 mlx5_1:2");
  for (const char* yes : {"1", "2", "True"}) EXPECT_EQ(allowed("NCCL_IB_DISABLE", yes), "");
  {
    const ScopedVariable overridden("NCCL_IB_DISABLE", "1");
    EXPECT_EQ(allowed("UCX_NET_DEVICES", "eth0,mlx5_1:2"), "mlx5_1:2");
    EXPECT_EQ(allowed("UCX_NET_DEVICES", "eth0"), "");
    EXPECT_EQ(allowed("UCX_NET_DEVICES", "all"), "irdma0:1 mlx5_10:1 mlx5_1:1 mlx5_1:2");
  }
  expect_warning([&] { EXPECT_EQ(allowed("NCCL_IB_HCA", "mlx4"), ""); },
                 {"NCCL_IB_HCA=mlx4", "TCP", "irdma0:1"});
  fs::remove_all(folder);
}

TEST(NcclsVariables, DisablePeerAccessUnlessOursSaysOtherwise) {
  EXPECT_EQ(settings_with({{"NCCL_P2P_DISABLE", "1"}}).gpu_link, GpuLink::host);
  EXPECT_EQ(settings_with({{"NCCL_P2P_DISABLE", "0"}}).gpu_link, GpuLink::automatic);
  EXPECT_EQ(settings_with({{"NCCL_P2P_DISABLE", "1"}, {"ALLFOLD_GPU_LINK", "auto"}}).gpu_link,
            GpuLink::automatic);
}

TEST(NcclsVariables, LimitGpuDirectRdmaUnlessOursSaysOtherwise) {
  const auto path = [](const Variables& variables) {
    return settings_with(variables).gpu_direct_path;
  };
  EXPECT_EQ(path({}), PciPath::switches);
  for (const char* off : {"LOC", "0"})
    EXPECT_EQ(path({{"NCCL_NET_GDR_LEVEL", off}}), PciPath::none);
  EXPECT_EQ(path({{"NCCL_NET_GDR_LEVEL", "PHB"}}), PciPath::host_bridge);
  EXPECT_EQ(path({{"NCCL_NET_GDR_LEVEL", "5"}}), PciPath::system);
  EXPECT_EQ(path({{"NCCL_NET_GDR_LEVEL", "SYS"}, {"ALLFOLD_GPU_DIRECT_RDMA", "0"}}), PciPath::none);
  EXPECT_EQ(path({{"NCCL_NET_GDR_LEVEL", "0"}, {"ALLFOLD_GPU_DIRECT_RDMA", "1"}}),
            PciPath::switches);
}

TEST(NcclsVariables, WithABadValueAreIgnoredWithAWarning) {
  for (const char* name :
       {"NCCL_SOCKET_FAMILY", "NCCL_IB_DISABLE", "NCCL_P2P_DISABLE", "NCCL_NET_GDR_LEVEL"}) {
    expect_warning(
        [&] {
          settings_with({{name, "maybe"}});
        },
        {std::string{name} + "=maybe is ignored"});
  }
}

TEST(AnId, KeepsTheFirstAddressesThatFit) {
  const auto kept = [](const std::vector<bootstrap::Address>& addresses) {
    const UniqueId id =
        bootstrap::with_server_address(UniqueId::generate_local(), {7, 65'535, addresses});
    const bootstrap::ServerAddress server = bootstrap::server_address_of(id);
    EXPECT_EQ(server.port, 65'535U);
    EXPECT_TRUE(std::equal(server.addresses.begin(), server.addresses.end(), addresses.begin()));
    return server.addresses.size();
  };
  std::vector<bootstrap::Address> alike;
  std::vector<bootstrap::Address> unlike(50);
  for (std::uint8_t index = 0; index < 50; ++index) {
    alike.push_back(address("10.88." + std::to_string(index) + ".1"));
    unlike[index].fill(index + 1);
  }
  EXPECT_EQ(kept(alike), 44U);
  EXPECT_EQ(kept(unlike), 5U);
  EXPECT_EQ(kept({bootstrap::loopback, bootstrap::loopback, address("::1"), address("10.0.0.1")}),
            4U);
}

TEST(AnId, WithDamagedAddressesIsReadWithinItsBytes) {
  for (int filler = 0; filler < 256; ++filler) {
    UniqueId id;
    id.bytes.fill(static_cast<std::byte>(filler));
    EXPECT_LE(bootstrap::server_address_of(id).addresses.size(), 46U);
  }
}

TEST(AnId, OfAnotherReleaseIsRefused) {
  UniqueId id = UniqueId::generate_local();
  id.bytes[7] = std::byte{1};
  expect_error<InvalidArgumentError>([&] { Communicator(1, 0, id, cpu()); }, {"another release"});
}

}  // namespace
}  // namespace allfold::test
