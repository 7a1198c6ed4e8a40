#include "bootstrap/descriptor_passing.hpp"

#include <fcntl.h>
#include <sys/socket.h>

#include <array>
#include <cerrno>
#include <cstring>

namespace allfold::bootstrap {
namespace {

/// Room for the control message that carries one descriptor.
using FileSpace = std::array<std::byte, CMSG_SPACE(sizeof(int))>;

Socket socket_from(const Descriptor& end) {
  Socket socket([&] { return fcntl(end.get(), F_DUPFD_CLOEXEC, 0); });
  if (!socket) throw_system_error("open a socket");
  return socket;
}

}  // namespace

ssize_t ReceivedFile::receive(int socket, std::span<std::byte> bytes, int flags) {
  iovec payload{bytes.data(), bytes.size()};
  alignas(cmsghdr) FileSpace space{};
  msghdr header{nullptr, 0, &payload, 1, space.data(), space.size(), 0};
  ssize_t got = recvmsg(socket, &header, flags | MSG_CMSG_CLOEXEC);
  // A kernel may report the end of a Unix socket once ahead of the peer's last message.
  if (got == 0 || (got < 0 && (errno == ECONNRESET || errno == ENOTCONN))) {
    header.msg_controllen = space.size();
    got = recvmsg(socket, &header, flags | MSG_CMSG_CLOEXEC);
  }
  if (got <= 0) return got;
  was_missed_ |= (header.msg_flags & MSG_CTRUNC) != 0;
  const cmsghdr* control = CMSG_FIRSTHDR(&header);
  if (control == nullptr || control->cmsg_type != SCM_RIGHTS) return got;
  // Padding leaves room for a second descriptor; if a peer sends one, the first is closed.
  for (std::size_t at = 0; CMSG_LEN(at + sizeof(int)) <= control->cmsg_len; at += sizeof(int)) {
    int fd = -1;
    std::memcpy(&fd, CMSG_DATA(control) + at, sizeof fd);
    file_ = Descriptor{fd};
  }
  return got;
}

Descriptor ReceivedFile::take() {
  if (std::exchange(was_missed_, false) && !file_) {
    errno = EMFILE;
    throw_system_error("receive another rank's memory");
  }
  return std::move(file_);
}

ssize_t send_with_file(int socket, std::span<std::byte> bytes, int file) {
  iovec payload{bytes.data(), bytes.size()};
  msghdr header{nullptr, 0, &payload, 1, nullptr, 0, 0};
  alignas(cmsghdr) FileSpace space{};
  if (file >= 0) {
    header.msg_control = space.data();
    header.msg_controllen = space.size();
    cmsghdr* control = CMSG_FIRSTHDR(&header);
    control->cmsg_level = SOL_SOCKET;
    control->cmsg_type = SCM_RIGHTS;
    control->cmsg_len = CMSG_LEN(sizeof file);
    std::memcpy(CMSG_DATA(control), &file, sizeof file);
  }
  return sendmsg(socket, &header, MSG_NOSIGNAL);
}

FileQueue::FileQueue() {
  constexpr int type = SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC;
  std::array<int, 2> ends{};
  back_ = Socket([&] { return socketpair(AF_UNIX, type, 0, ends.data()) == 0 ? ends[0] : -1; });
  if (!back_) throw_system_error("open a socket");
  front_ = socket_from(Descriptor{ends[1]});
}

FileQueue::FileQueue(const Descriptor& back, const Descriptor& front)
    : back_(socket_from(back)), front_(socket_from(front)) {}

void FileQueue::push(int file) const {
  std::byte mark{};
  if (send_with_file(back(), {&mark, 1}, file) < 0) throw_system_error("send to the other ranks");
}

Descriptor FileQueue::peek() const {
  std::byte mark{};
  ReceivedFile file;
  if (file.receive(front(), {&mark, 1}, MSG_PEEK) < 0 && errno != EAGAIN)
    throw_system_error("receive from another rank");
  return file.take();
}

// With no room for it, the file is dropped without ever being opened here.
void FileQueue::pop() const {
  std::byte mark{};
  recv(front(), &mark, 1, 0);
}

}  // namespace allfold::bootstrap
