// What a made-up sysfs says about RDMA devices.
#include "bootstrap/rdma_devices.hpp"

#include <sys/resource.h>
#include <unistd.h>

#include <fstream>

#include "support/ranks.hpp"

namespace allfold::test {
namespace {

using DeviceNames = std::vector<std::string>;

class MadeUpSysfs : public testing::Test {
 protected:
  void TearDown() override { std::filesystem::remove_all(root); }

  void write(const std::string& file, const std::string& line) const {
    std::filesystem::create_directories((root / file).parent_path());
    std::ofstream(root / file) << line << '\n';
  }

  void add_pci_device(const std::string& link, const std::string& path, int numa_node) const {
    write("sys/devices/" + path + "/numa_node", std::to_string(numa_node));
    std::filesystem::create_directories((root / link).parent_path());
    std::filesystem::create_symlink(root / "sys/devices" / path, root / link);
  }

  void add_gpu(const std::string& path, int numa_node) const {
    add_pci_device("sys/bus/pci/devices" + path.substr(path.rfind('/')), path, numa_node);
  }

  void add_nic(const std::string& name, const std::string& path, int numa_node,
               const std::string& link_layer = "InfiniBand") {
    add_pci_device("sys/class/infiniband/" + name + "/device", path, numa_node);
    write("sys/class/infiniband/" + name + "/ports/1/link_layer", link_layer);
    nics.push_back(name + ":1");
  }

  void expect_nearest(const std::string& gpu, const DeviceNames& devices, PciPath path) const {
    const bootstrap::NearestDevices nearest = bootstrap::nearest_rdma_devices(nics, gpu, root);
    EXPECT_EQ(nearest.devices, devices) << gpu;
    EXPECT_EQ(nearest.path, path) << gpu;
  }

  std::filesystem::path root = testing::TempDir() + "allfold-sysfs-" + std::to_string(getpid());
  DeviceNames nics;
};

TEST_F(MadeUpSysfs, TheNearestNicsShareASwitchOrElseAProcessor) {
  const std::string first_switch = "pci0000:15/0000:15:01.0/0000:16:00.0/";
  add_gpu(first_switch + "0000:17:00.0/0000:1b:00.0", 0);
  add_nic("near", first_switch + "0000:17:01.0/0000:1c:00.0", 0);
  const std::string second_switch = first_switch + "0000:17:02.0/0000:1d:00.0/";
  add_gpu(second_switch + "0000:1e:00.0/0000:1f:00.0", 0);
  add_nic("same_node", "pci0000:40/0000:40:01.0/0000:41:00.0", 0);
  add_gpu("pci0000:60/0000:60:01.0/0000:61:00.0", 0);
  add_nic("far", "pci0000:90/0000:90:01.0/0000:91:00.0", 1);
  add_gpu("pci0000:90/0000:90:02.0/0000:92:00.0", 1);
  add_gpu("pci0000:c0/0000:c0:01.0/0000:c1:00.0", 2);

  expect_nearest("0000:1B:00.0", {"near:1"}, PciPath::one_switch);
  expect_nearest("0000:1f:00.0", {"near:1"}, PciPath::switches);
  expect_nearest("0000:61:00.0", {"near:1", "same_node:1"}, PciPath::host_bridge);
  expect_nearest("0000:92:00.0", {"far:1"}, PciPath::host_bridge);
  expect_nearest("0000:c1:00.0", nics, PciPath::system);
  expect_nearest("0000:ff:00.0", nics, PciPath::system);

  add_nic("ethernet", second_switch + "0000:1e:01.0/0000:20:00.0", 0, "Ethernet");
  expect_nearest("0000:1f:00.0", {"near:1"}, PciPath::switches);
  nics = {"ethernet:1"};
  expect_nearest("0000:1f:00.0", nics, PciPath::one_switch);
}

TEST(NearestNics, AreSpreadOverTheRanksThatShareThem) {
  const DeviceNames three{"a", "b", "c"};
  EXPECT_EQ(bootstrap::share_of_devices(three, 0, 1), three);
  EXPECT_EQ(bootstrap::share_of_devices(three, 0, 2), (DeviceNames{"a", "c"}));
  EXPECT_EQ(bootstrap::share_of_devices(three, 1, 2), DeviceNames{"b"});
  for (std::size_t rank = 0; rank < 8; ++rank)
    EXPECT_EQ(bootstrap::share_of_devices(three, rank, 8), DeviceNames{three[rank % 3]});
}

TEST_F(MadeUpSysfs, EachReasonWhyADeviceCannotWorkIsNamed) {
  const auto problem = [&] { return bootstrap::rdma_device_problem("mlx5_0:1", root); };
  const std::string port = "sys/class/infiniband/mlx5_0/ports/1/";
  write(port + "state", "1: DOWN");
  EXPECT_EQ(problem(), "port mlx5_0:1 is not active (DOWN)");
  write(port + "state", "4: ACTIVE");
  write(port + "gids/0", "0000:0000:0000:0000:0000:0000:0000:0000");
  EXPECT_EQ(problem(), "port mlx5_0:1 has no GID");
  write(port + "gids/1", "0000:0000:0000:0000:0000:ffff:0a00:0001");
  write("sys/class/infiniband_verbs/uverbs0/ibdev", "mlx5_1");
  expect_mentions(problem(), {"ib_uverbs"});
  write("sys/class/infiniband_verbs/uverbs1/ibdev", "mlx5_0");
  expect_mentions(problem(), {"dev/infiniband/uverbs1 (No such file or directory)"});
  write("dev/infiniband/uverbs1", "");
  EXPECT_EQ(problem(), "");
}

TEST(ProcessesWithLittleLockedMemory, AreToldSo) {
  Child process([] {
    const rlimit little{64 << 10, 64 << 10};
    ASSERT_EQ(setrlimit(RLIMIT_MEMLOCK, &little), 0);
    // Root has no limit. Anyone else cannot change its user, and need not.
    constexpr uid_t nobody = 65'534;
    std::ignore = setuid(nobody);
    expect_mentions(bootstrap::locked_memory_problem(), {"`ulimit -l` allows 64 KiB"});
  });
  EXPECT_EQ(process.join(), 0);
}

}  // namespace
}  // namespace allfold::test
