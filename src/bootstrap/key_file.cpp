// Reads the user's key file, and makes it if there is none.
#include <fcntl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstdlib>
#include <system_error>

#include "bootstrap/rendezvous.hpp"
#include "util/posix.hpp"
#include "util/process.hpp"
#include "util/standard_descriptors.hpp"
#include "util/text.hpp"

namespace allfold::bootstrap {
namespace {

constexpr std::size_t max_key_file_bytes = 4096;
constexpr const char* remedy_without_key_file =
    "; a job across hosts needs that file, or else ALLFOLD_SECRET set to the same long random word "
    "on every rank";

[[noreturn]] void throw_key_file_error(const char* action, const std::string& path) {
  if (errno == EMFILE) throw_system_error(concat(action, " the key file ", path));
  throw ResourceError(concat("could not ", action, " the key file ", path, ": ",
                             std::generic_category().message(errno), remedy_without_key_file));
}

/// The file gets its name only once it is complete, and never replaces another's.
void make_key_file(const std::string& folder, const std::string& path) {
  if (mkdir(folder.c_str(), S_IRWXU) != 0 && errno != EEXIST) throw_key_file_error("make", path);
  std::array<std::byte, 32> random{};
  fill_random(random);
  const std::string line = to_hex(random) + "\n";
  // Past this limit the kernel would end the process with SIGXFSZ.
  if (rlimit limit{}; getrlimit(RLIMIT_FSIZE, &limit) == 0 && limit.rlim_cur < line.size()) {
    errno = EFBIG;
    throw_system_error("make the key file " + path);
  }
  std::string draft = path + ".XXXXXX";
  const Descriptor file{mkostemp(draft.data(), O_CLOEXEC)};
  if (!file) throw_key_file_error("make", path);
  errno = ENOSPC;  // What a short write means.
  const bool made = write(file.get(), line.data(), line.size()) == std::ssize(line) &&
                    fsync(file.get()) == 0 &&
                    (link(draft.c_str(), path.c_str()) == 0 || errno == EEXIST);
  const int reason = errno;
  unlink(draft.c_str());
  errno = reason;
  if (!made) throw_key_file_error("make", path);
}

void check_key_file(const Descriptor& file, const std::string& path) {
  struct stat facts {};
  if (fstat(file.get(), &facts) != 0) throw_key_file_error("inspect", path);
  const auto refuse = [&](const auto&... fault) {
    throw InvalidArgumentError(concat("the key file ", path, fault...));
  };
  if (!S_ISREG(facts.st_mode)) refuse(" is not a regular file; remove it, and a new one is made");
  if (facts.st_uid != geteuid()) {
    refuse(" belongs to user ", facts.st_uid, ", not to this one (", geteuid(),
           "); remove it, set HOME to this user's own folder, or set ALLFOLD_SECRET");
  }
  if ((facts.st_mode & (S_IRWXG | S_IRWXO)) != 0)
    refuse(" is open to other users; run `chmod 600 ", path, "`, or remove it for a new key");
}

}  // namespace

std::string read_key_file() {
  const char* home = std::getenv("HOME");
  if (home == nullptr || *home == '\0') {
    throw ResourceError(concat("HOME is not set, so there is no key file ", key_file_name,
                               remedy_without_key_file));
  }
  const std::string folder = concat(home, "/.allfold");
  const std::string path = folder + "/key";
  const StandardDescriptorGuard guard;
  // Opening a FIFO must not wait.
  constexpr int flags = O_RDONLY | O_CLOEXEC | O_NONBLOCK;
  Descriptor file{open(path.c_str(), flags)};
  if (!file && errno == ENOENT) {
    make_key_file(folder, path);
    file = Descriptor{open(path.c_str(), flags)};
  }
  if (!file) throw_key_file_error("read", path);
  check_key_file(file, path);

  std::string text(max_key_file_bytes + 1, '\0');
  const ssize_t bytes = read(file.get(), text.data(), text.size());
  if (bytes < 0) throw_key_file_error("read", path);
  text.resize(bytes);
  constexpr std::string_view byte_order_mark = "\xEF\xBB\xBF";
  const std::string_view key = trimmed(std::string_view{text}.substr(
      text.starts_with(byte_order_mark) ? byte_order_mark.size() : 0));
  std::string fault;
  if (key.empty()) fault = "is empty";
  if (key.find('\0') != key.npos) fault = "is not ASCII or UTF-8 text";
  if (text.size() > max_key_file_bytes)
    fault = "is longer than " + format_bytes(max_key_file_bytes);
  if (fault.empty()) return std::string{key};
  throw InvalidArgumentError(
      concat("the key file ", path, " ", fault, "; remove it, and a new one is made"));
}

bool key_file_exists() {
  const char* home = std::getenv("HOME");
  return home != nullptr && access(concat(home, "/.allfold/key").c_str(), F_OK) == 0;
}

}  // namespace allfold::bootstrap
