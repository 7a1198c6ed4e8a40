#include "bootstrap/link.hpp"

#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>

#include "core/signature.hpp"
#include "util/standard_descriptors.hpp"

namespace allfold::bootstrap {
namespace {

Socket make_socket() {
  Socket made([] { return socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0); });
  if (!made) throw_system_error("open a socket");
  return made;
}

/// Calls `bind` or `connect` with an abstract name: one that starts with a zero byte.
int at_place(int (*action)(int, const sockaddr*, socklen_t), int fd, const std::string& place) {
  sockaddr_un address{};
  address.sun_family = AF_UNIX;
  const std::size_t length = place.copy(&address.sun_path[1], sizeof address.sun_path - 1);
  return action(fd, reinterpret_cast<const sockaddr*>(&address),
                offsetof(sockaddr_un, sun_path) + 1 + length);
}

/// A message's header, with room for one descriptor.
struct Envelope {
  explicit Envelope(std::vector<std::byte>& bytes) : payload{bytes.data(), bytes.size()} {
    header.msg_iov = &payload;
    header.msg_iovlen = 1;
    header.msg_control = control.data();
    header.msg_controllen = control.size();
  }

  void enclose(int file) {
    cmsghdr* part = CMSG_FIRSTHDR(&header);
    part->cmsg_level = SOL_SOCKET;
    part->cmsg_type = SCM_RIGHTS;
    part->cmsg_len = CMSG_LEN(sizeof file);
    std::memcpy(CMSG_DATA(part), &file, sizeof file);
  }

  /// Padding leaves room for a second descriptor; if a peer sends one, the first is closed.
  [[nodiscard]] Descriptor enclosed() const {
    Descriptor file;
    const cmsghdr* part = CMSG_FIRSTHDR(&header);
    if (part == nullptr || part->cmsg_type != SCM_RIGHTS) return file;
    for (std::size_t at = 0; CMSG_LEN(at + sizeof(int)) <= part->cmsg_len; at += sizeof(int)) {
      int fd = -1;
      std::memcpy(&fd, CMSG_DATA(part) + at, sizeof fd);
      file = Descriptor{fd};
    }
    return file;
  }

  iovec payload;
  msghdr header{};
  alignas(cmsghdr) std::array<std::byte, CMSG_SPACE(sizeof(int))> control{};
};

}  // namespace

Link Link::connect(const std::string& place) {
  Socket socket = make_socket();
  if (at_place(::connect, socket.get(), place) == 0) return Link{std::move(socket)};
  if (errno == ECONNREFUSED || errno == ENOENT || errno == EAGAIN || errno == EINTR) return {};
  throw_system_error("connect to the other ranks");
}

bool Link::peer_is_own_user() const {
  ucred peer{};
  socklen_t length = sizeof peer;
  return getsockopt(fd(), SOL_SOCKET, SO_PEERCRED, &peer, &length) == 0 && peer.uid == geteuid();
}

bool Link::send(const Message& message, int file) const {
  std::vector<std::byte> bytes = encode(message);
  Envelope envelope(bytes);
  if (file >= 0) {
    envelope.enclose(file);
  } else {
    envelope.header.msg_controllen = 0;
  }
  if (sendmsg(fd(), &envelope.header, MSG_NOSIGNAL) >= 0) return true;
  if (errno == EAGAIN || errno == EINTR) return false;
  if (errno == EPIPE || errno == ECONNRESET || errno == ENOTCONN) return true;
  throw_system_error("send to another rank");
}

std::optional<Delivery> Link::receive() const {
  std::vector<std::byte> bytes(max_message_bytes);
  Envelope envelope(bytes);
  const StandardDescriptorGuard guard;
  ssize_t length = recvmsg(fd(), &envelope.header, MSG_CMSG_CLOEXEC);
  // A reset is reported once, ahead of the peer's last words. So is the end of the connection, if
  // the peer speaks and hangs up just after the kernel has found nothing to read.
  if (length == 0 || (length < 0 && errno == ECONNRESET)) {
    envelope.header.msg_controllen = envelope.control.size();
    length = recvmsg(fd(), &envelope.header, MSG_CMSG_CLOEXEC);
  }
  if (length < 0) {
    if (errno == EAGAIN || errno == EINTR) return std::nullopt;
    if (errno == ECONNRESET) return Delivery{};
    throw_system_error("receive from another rank");
  }
  Delivery delivery{std::nullopt, envelope.enclosed()};
  if ((envelope.header.msg_flags & MSG_TRUNC) == 0) {
    delivery.message = decode(std::span{bytes}.first(length));
  }
  if ((envelope.header.msg_flags & MSG_CTRUNC) != 0 && !delivery.file && delivery.as<Data>()) {
    errno = EMFILE;
    throw_system_error("receive another rank's memory");
  }
  return delivery;
}

std::optional<Listener> Listener::open(const std::string& place) {
  Socket socket = make_socket();
  if (at_place(bind, socket.get(), place) != 0) {
    if (errno == EADDRINUSE) return std::nullopt;
    throw_system_error("name a socket");
  }
  if (listen(socket.get(), max_ranks) != 0) throw_system_error("listen for the other ranks");
  return Listener{std::move(socket)};
}

Link Listener::accept() const {
  Socket socket([&] { return accept4(fd(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK); });
  if (!socket && errno != EAGAIN && errno != EINTR && errno != ECONNABORTED) {
    throw_system_error("accept another rank");
  }
  return Link{std::move(socket)};
}

}  // namespace allfold::bootstrap
