#include "bootstrap/connection.hpp"

#include <netinet/tcp.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>

#include "core/signature.hpp"
#include "util/posix.hpp"
#include "util/text.hpp"

namespace allfold::bootstrap {
namespace {

using Length = std::uint32_t;

constexpr int socket_flags = SOCK_NONBLOCK | SOCK_CLOEXEC;

bool must_try_again() { return errno == EAGAIN || errno == EINTR; }

/// No network lies between the ends of a Unix socket, so any other error is this process's own.
bool peer_has_gone() { return errno == EPIPE || errno == ECONNRESET || errno == ENOTCONN; }

Socket open_socket(int family) {
  return Socket([&] { return socket(family, SOCK_STREAM | socket_flags, 0); });
}

bool may_talk_to_peer(const Socket& socket, const SocketAddress& address) {
  if (!address.own_user_only) return true;
  ucred peer{};
  socklen_t size = sizeof peer;
  return getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 &&
         peer.uid == geteuid();
}

Connection open_local(SocketAddress address) {
  Socket socket = open_socket(AF_UNIX);
  if (!socket) throw_system_error("open a socket");
  if (connect(socket.get(), address.get(), address.size) == 0)
    return may_talk_to_peer(socket, address) ? Connection{std::move(socket), true} : Connection{};
  if (errno == ECONNREFUSED || errno == ENOENT || must_try_again()) return {};
  throw_system_error("connect to the other ranks");
}

void set_option(const Socket& socket, int level, int option, int value) {
  setsockopt(socket.get(), level, option, &value, sizeof value);
}

/// While this is on, an ICMP error ends the connection, and is kept for `has_icmp_error`.
void keep_icmp_errors(const Socket& socket, int on) {
  set_option(socket, IPPROTO_IP, IP_RECVERR, on);
  set_option(socket, IPPROTO_IPV6, IPV6_RECVERR, on);
}

bool has_icmp_error(const Socket& socket) {
  msghdr message{};
  return recvmsg(socket.get(), &message, MSG_ERRQUEUE) >= 0;
}

Socket open_counter() {
  return Socket([] { return eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC); });
}

}  // namespace

Connection Connection::open(SocketAddress address) {
  if (address.is_local()) return open_local(address);
  Socket socket = open_socket(address.storage.ss_family);
  if (!socket && errno != EAFNOSUPPORT) throw_system_error("open a TCP socket");
  keep_icmp_errors(socket, 1);
  Connection connection{std::move(socket), false};
  connection.is_opening_ = true;
  if (connect(connection.socket_.get(), address.get(), address.size) != 0 && errno != EINPROGRESS) {
    connection.note_error();
    connection.socket_ = {};
  }
  return connection;
}

Connection::Connection(Socket socket, bool is_local)
    : socket_(std::move(socket)), is_local_(is_local) {
  if (socket_ && !is_local_) set_option(socket_, IPPROTO_TCP, TCP_NODELAY, 1);
}

Connection::Ending Connection::ending() const {
  if (error_ == 0) return Ending::closed;
  const bool is_reset =
      error_ == ECONNRESET || error_ == EPIPE || (error_ == ECONNREFUSED && is_opening_);
  if (!is_reset) return Ending::silence;
  return was_in_doubt_ ? Ending::reset_after_silence : Ending::reset;
}

void Connection::end_after_silence(Seconds limit) const {
  if (!socket_ || is_local_) return;
  // The kernel looks at the limit only when it probes, once a second.
  constexpr Seconds longest{86'400};
  const double milliseconds = 1000 * std::clamp(limit - Seconds{1}, Seconds{1}, longest).count();
  set_option(socket_, SOL_SOCKET, SO_KEEPALIVE, 1);
  set_option(socket_, IPPROTO_TCP, TCP_KEEPIDLE, 1);
  set_option(socket_, IPPROTO_TCP, TCP_KEEPINTVL, 1);
  set_option(socket_, IPPROTO_TCP, TCP_USER_TIMEOUT, static_cast<int>(milliseconds));
}

// The other end may have closed the connection meanwhile, with its last messages undelivered. And
// as it waits ever longer before it sends a packet again, it may give up well after the path is
// back.
bool Connection::look_for_silence() {
  tcp_info info{};
  socklen_t size = sizeof info;
  getsockopt(socket_.get(), IPPROTO_TCP, TCP_INFO, &info, &size);
  if (info.tcpi_retransmits == 0 && info.tcpi_probes == 0) return false;
  unsigned limit = 0;
  size = sizeof limit;
  getsockopt(socket_.get(), IPPROTO_TCP, TCP_USER_TIMEOUT, &limit, &size);
  in_doubt_until_ = Clock::now() + std::chrono::milliseconds{limit} + std::chrono::seconds{2};
  return true;
}

pollfd Connection::event() const {
  return {socket_.get(), static_cast<short>(flushed() ? POLLIN : POLLIN | POLLOUT), 0};
}

Address Connection::own_address() const {
  SocketAddress own;
  getsockname(socket_.get(), own.get(), &own.size);
  return own.address();
}

Address Connection::peer_address() const {
  SocketAddress peer;
  getpeername(socket_.get(), peer.get(), &peer.size);
  return peer.address();
}

void Connection::send_frame(std::span<const std::byte> frame, int file) {
  if (!socket_) return;
  const bool was_flushed = flushed();
  put_list(outgoing_, frame, max_message_bytes);
  if (was_flushed || file >= 0) flush(file);
}

void Connection::note_error() {
  if (error_ != 0 || must_try_again()) return;
  error_ = errno;
  was_in_doubt_ = !is_opening_ && (look_for_silence() || Clock::now() < in_doubt_until_);
  // A firewall's refusal has the same number as the other host's.
  if (error_ == ECONNREFUSED && has_icmp_error(socket_)) error_ = EHOSTUNREACH;
}

void Connection::flush(int file) {
  if (flushed()) return;
  const ssize_t sent = send_with_file(socket_.get(), outgoing_, file);
  if (sent < 0 && is_local_ && !peer_has_gone() && (file >= 0 || !must_try_again())) {
    outgoing_.clear();
    throw_system_error("send to another rank");
  }
  if (sent < 0) note_error();
  outgoing_.erase(outgoing_.begin(),
                  error_ != 0 ? outgoing_.end() : outgoing_.begin() + std::max<ssize_t>(sent, 0));
}

ssize_t Connection::read_up_to(std::size_t size) {
  const std::size_t have = incoming_.size();
  incoming_.resize(size);
  const std::span room = std::span{incoming_}.subspan(have);
  const ssize_t got = is_local_ ? file_.receive(socket_.get(), room)
                                : recv(socket_.get(), room.data(), room.size(), 0);
  incoming_.resize(have + std::max<ssize_t>(got, 0));
  if (got < 0 && is_local_ && !peer_has_gone() && !must_try_again())
    throw_system_error("receive from another rank");
  if (got < 0) note_error();
  return got;
}

// It reads no further than one frame, so that `poll` shows whether another is waiting.
std::optional<std::vector<std::byte>> Connection::receive_frame() {
  if (!socket_) return std::nullopt;
  flush();
  for (;;) {
    const auto length = ByteReader(incoming_).get<Length>();
    if (length > max_message_bytes) break;
    if (incoming_.size() == sizeof length + length) {
      incoming_.erase(incoming_.begin(), incoming_.begin() + sizeof length);
      return std::exchange(incoming_, {});
    }
    const ssize_t got = read_up_to(sizeof length + length);
    if (got < 0 && error_ == 0) return std::nullopt;
    if (got <= 0) break;
    if (std::exchange(is_opening_, false)) keep_icmp_errors(socket_, 0);
  }
  close();
  return std::nullopt;
}

void Connection::close() {
  socket_ = {};
  outgoing_.clear();
}

ListeningSocket::ListeningSocket(std::uint16_t port, bool loopback_only) {
  Address address = loopback;
  if (!loopback_only) socket_ = open_socket(AF_INET6);
  if (socket_) {
    address = {};
    set_option(socket_, IPPROTO_IPV6, IPV6_V6ONLY, 0);
  } else {
    socket_ = open_socket(AF_INET);
    if (!loopback_only) std::fill(address.end() - 4, address.end(), 0);
  }
  if (!socket_) throw_system_error("open a TCP socket");
  if (port != 0) set_option(socket_, SOL_SOCKET, SO_REUSEADDR, 1);
  address_ = {address, port};
  if (bind(socket_.get(), address_.get(), address_.size) != 0 ||
      listen(socket_.get(), SOMAXCONN) != 0 ||
      getsockname(socket_.get(), address_.get(), &address_.size) != 0) {
    throw_system_error(concat("listen on TCP port ", port));
  }
}

ListeningSocket::ListeningSocket(SocketAddress address)
    : address_(address), socket_(open_socket(AF_UNIX)) {
  if (!socket_) throw_system_error("open a socket");
  if (bind(socket_.get(), address_.get(), address_.size) != 0) {
    if (errno != EADDRINUSE) throw_system_error("name a socket");
    socket_ = {};
  } else if (listen(socket_.get(), max_ranks) != 0) {
    throw_system_error("listen for the other ranks");
  }
}

// This frees a port at once, even while another thread's `poll` holds the socket.
ListeningSocket::~ListeningSocket() {
  if (!address_.is_local()) shutdown(socket_.get(), SHUT_RDWR);
}

Connection ListeningSocket::accept() const {
  // No more than this are queued, so a stream of other users' connections cannot hold the thread.
  for (int dropped = 0; dropped <= max_ranks; ++dropped) {
    Socket socket([&] { return accept4(socket_.get(), nullptr, nullptr, socket_flags); });
    if (!socket && (must_try_again() || errno == ECONNABORTED)) break;
    if (!socket) throw_system_error("accept another rank");
    if (may_talk_to_peer(socket, address_)) return {std::move(socket), address_.is_local()};
  }
  return {};
}

EventFd::EventFd() : counter_(open_counter()) {
  if (!counter_) throw_system_error("make an event descriptor");
}

void EventFd::signal() const { eventfd_write(counter_.get(), 1); }

void EventFd::reset() const {
  eventfd_t signals = 0;
  eventfd_read(counter_.get(), &signals);
}

bool has_earlier_release(SocketAddress address) {
  const Socket probe([] { return socket(AF_UNIX, SOCK_SEQPACKET | socket_flags, 0); });
  return probe && connect(probe.get(), address.get(), address.size) == 0 &&
         may_talk_to_peer(probe, address);
}

bool has_descriptors(int count) {
  std::vector<Socket> opened;
  opened.reserve(count);
  while (std::ssize(opened) < count) {
    if (!opened.emplace_back(open_counter())) return false;
  }
  return true;
}

void require_descriptors(int count, std::string_view action) {
  if (!has_descriptors(count)) throw_system_error(action);
}

void ShortageWatch::check(std::string_view action) {
  if (has_descriptors(1)) return since_.reset();
  since_ = since_.value_or(Clock::now());
  if (Clock::now() - *since_ >= std::chrono::milliseconds{300}) throw_system_error(action);
}

bool wait_for_any(std::span<pollfd> events, std::chrono::milliseconds limit) {
  return poll(events.data(), events.size(), static_cast<int>(limit.count())) >= 0 || errno == EINTR;
}

}  // namespace allfold::bootstrap
