#include "bootstrap/connection.hpp"

#include <netinet/tcp.h>
#include <sys/eventfd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>

#include "util/posix.hpp"
#include "util/text.hpp"

namespace allfold::bootstrap {
namespace {

using Length = std::uint32_t;

Socket open_tcp(int family) {
  return Socket([&] { return socket(family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0); });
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

Connection Connection::open(const Address& address, std::uint16_t port) {
  SocketAddress peer(address, port);
  Socket socket = open_tcp(peer.storage.ss_family);
  if (!socket && errno != EAFNOSUPPORT) throw_system_error("open a TCP socket");
  keep_icmp_errors(socket, 1);
  Connection connection{std::move(socket)};
  connection.is_opening_ = true;
  if (connect(connection.socket_.get(), peer.get(), peer.size) != 0 && errno != EINPROGRESS) {
    connection.note_error();
    connection.socket_ = {};
  }
  return connection;
}

Connection::Connection(Socket socket) : socket_(std::move(socket)) {
  if (socket_) set_option(socket_, IPPROTO_TCP, TCP_NODELAY, 1);
}

Connection::Ending Connection::ending() const {
  if (error_ == 0) return Ending::closed;
  const bool is_reset =
      error_ == ECONNRESET || error_ == EPIPE || (error_ == ECONNREFUSED && is_opening_);
  if (!is_reset) return Ending::silence;
  return was_in_doubt_ ? Ending::reset_after_silence : Ending::reset;
}

void Connection::end_after_silence(Seconds limit) const {
  // The kernel looks at the limit only when it probes, once a second.
  constexpr Seconds longest{86'400};
  const double milliseconds = 1000 * std::clamp(limit - Seconds{1}, Seconds{1}, longest).count();
  set_option(socket_, SOL_SOCKET, SO_KEEPALIVE, 1);
  set_option(socket_, IPPROTO_TCP, TCP_KEEPIDLE, 1);
  set_option(socket_, IPPROTO_TCP, TCP_KEEPINTVL, 1);
  set_option(socket_, IPPROTO_TCP, TCP_USER_TIMEOUT, static_cast<int>(milliseconds));
}

// The other end may have closed the connection meanwhile, with its last words undelivered. And as
// it waits ever longer before it sends a packet again, it may give up well after the path is back.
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

void Connection::send(const Message& message) {
  if (!socket_) return;
  const std::vector<std::byte> body = encode(message);
  const auto length = static_cast<Length>(body.size());
  const bool was_flushed = flushed();
  const std::size_t at = outgoing_.size();
  outgoing_.resize(at + sizeof length + length);
  std::memcpy(&outgoing_[at], &length, sizeof length);
  std::memcpy(&outgoing_[at + sizeof length], body.data(), length);
  if (was_flushed) flush();
}

void Connection::note_error() {
  if (error_ != 0 || errno == EAGAIN || errno == EINTR) return;
  error_ = errno;
  was_in_doubt_ = !is_opening_ && (look_for_silence() || Clock::now() < in_doubt_until_);
  // A firewall's refusal has the same number as the other host's.
  if (error_ == ECONNREFUSED && has_icmp_error(socket_)) error_ = EHOSTUNREACH;
}

void Connection::flush() {
  if (flushed()) return;
  const ssize_t sent = ::send(socket_.get(), outgoing_.data(), outgoing_.size(), MSG_NOSIGNAL);
  if (sent < 0) note_error();
  outgoing_.erase(outgoing_.begin(),
                  error_ != 0 ? outgoing_.end() : outgoing_.begin() + std::max<ssize_t>(sent, 0));
}

std::optional<Message> Connection::receive() {
  if (!socket_) return std::nullopt;
  flush();
  for (;;) {
    const std::size_t have = incoming_.size();
    Length length = 0;
    if (have >= sizeof length) std::memcpy(&length, incoming_.data(), sizeof length);
    if (length > max_message_bytes) break;
    if (have == sizeof length + length) {
      auto message = decode(std::span{incoming_}.subspan(sizeof length));
      incoming_.clear();
      if (message) return message;
      break;
    }
    incoming_.resize(sizeof length + length);
    const ssize_t got = recv(socket_.get(), &incoming_[have], incoming_.size() - have, 0);
    if (got < 0) note_error();
    incoming_.resize(have + std::max<ssize_t>(got, 0));
    if (got < 0 && error_ == 0) return std::nullopt;
    if (got <= 0) break;
    if (std::exchange(is_opening_, false)) keep_icmp_errors(socket_, 0);
  }
  socket_ = {};
  outgoing_.clear();
  return std::nullopt;
}

Port::Port(std::uint16_t number, bool loopback_only) {
  Address address = loopback;
  if (!loopback_only) socket_ = open_tcp(AF_INET6);
  if (socket_) {
    address = {};
    set_option(socket_, IPPROTO_IPV6, IPV6_V6ONLY, 0);
  } else {
    socket_ = open_tcp(AF_INET);
    if (!loopback_only) std::fill(address.end() - 4, address.end(), 0);
  }
  if (!socket_) throw_system_error("open a TCP socket");
  if (number != 0) set_option(socket_, SOL_SOCKET, SO_REUSEADDR, 1);
  SocketAddress own(address, number);
  if (bind(socket_.get(), own.get(), own.size) != 0 || listen(socket_.get(), SOMAXCONN) != 0 ||
      getsockname(socket_.get(), own.get(), &own.size) != 0) {
    throw_system_error(concat("listen on TCP port ", number));
  }
  number_ = own.port();
}

Connection Port::accept() const {
  return Connection{Socket(
      [&] { return accept4(socket_.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC); })};
}

EventFd::EventFd() : counter_(open_counter()) {
  if (!counter_) throw_system_error("make an event descriptor");
}

void EventFd::ring() const { eventfd_write(counter_.get(), 1); }

void EventFd::reset() const {
  eventfd_t rings = 0;
  eventfd_read(counter_.get(), &rings);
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

void wait_for_any(std::vector<pollfd> events, std::chrono::milliseconds limit) {
  poll(events.data(), events.size(), static_cast<int>(limit.count()));
}

}  // namespace allfold::bootstrap
