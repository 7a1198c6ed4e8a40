#include "transport/ucx_worker.hpp"

#include <algorithm>
#include <limits>
#include <mutex>
#include <thread>
#include <utility>

#include "bootstrap/connection.hpp"
#include "util/process.hpp"

namespace allfold::transport {
namespace {

ucp_request_param_t in_host_memory() {
  ucp_request_param_t params{};
  params.op_attr_mask = UCP_OP_ATTR_FIELD_MEMORY_TYPE;
  params.memory_type = UCS_MEMORY_TYPE_HOST;
  return params;
}

ucp_request_param_t of_datatype(ucp_datatype_t datatype) {
  ucp_request_param_t params = in_host_memory();
  params.op_attr_mask |= UCP_OP_ATTR_FIELD_DATATYPE;
  params.datatype = datatype;
  return params;
}

/// The datatype of a receive whose buffer is a `UcxFragmentReader`.
ucp_datatype_t make_reader_datatype(const Ucx& ucx) {
  ucp_generic_dt_ops_t steps{};
  steps.start_unpack = [](void* /*context*/, void* reader, std::size_t) { return reader; };
  steps.packed_size = [](void* /*reader*/) -> std::size_t {
    return std::numeric_limits<int>::max();
  };
  steps.unpack = [](void* reader, std::size_t offset, const void* data, std::size_t bytes) {
    static_cast<UcxFragmentReader*>(reader)->read(offset,
                                                  {static_cast<const std::byte*>(data), bytes});
    return UCS_OK;
  };
  steps.finish = [](void* /*reader*/) {};
  ucp_datatype_t datatype = 0;
  ucx.check(ucx.dt_create_generic(&steps, nullptr, &datatype), "make a datatype");
  return datatype;
}

}  // namespace

UcxWorker::UcxWorker(const Ucx& ucx, const UcxDevices& devices)
    : ucx_(ucx),
      context_(ucx.context(devices)),
      is_rdma_(devices.is_rdma),
      sender_(make_worker()),
      receiver_(make_worker()) {}

UcxWorker::WorkerHandle UcxWorker::make_worker() const {
  ucp_worker_params_t params{};
  params.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE;
  params.thread_mode = UCS_THREAD_MODE_SERIALIZED;
  ucp_worker_h worker = nullptr;
  ucx_.check(ucx_.worker_create(context_, &params, &worker), "make a worker");
  return {worker, ucx_.worker_destroy};
}

UcxWorker::~UcxWorker() {
  for (UcxRequest* request : requests_) {
    if (!request->sends) ucx_.request_cancel(receiver_.get(), request);
  }
  for (const UcxRemoteWorker& peer : peers_) close(peer.out, sender_);
  // A receive whose rendezvous has begun cannot be cancelled, and UCX aborts if it outlasts the
  // endpoint that UCX made for it. Connecting back yields that endpoint, and closing it ends both.
  for (UcxRequest* request : requests_) {
    if (!is_rdma_ || request->sends || request->peer < 0 ||
        peers_[request->peer].in.endpoint != nullptr ||
        ucx_.request_check_status(request) != UCS_INPROGRESS)
      continue;
    connect(peers_[request->peer].in, receiver_, request->peer);
    close(peers_[request->peer].in, receiver_);
  }
  for (UcxRequest* request : requests_) ucx_.request_free(request);
  if (is_rdma_) return;
  // UCX aborts if it cannot open a socket while it destroys a worker. Over TCP, one that nobody
  // advances moves no byte either, so it can wait for the next time.
  auto& [mutex, retired] = per_process<Guarded<std::vector<ucp_worker_h>>>();
  const std::lock_guard lock(mutex);
  retired.insert(retired.end(), {receiver_.release(), sender_.release()});
  if (!bootstrap::has_descriptors(2)) return;
  for (ucp_worker_h worker : std::exchange(retired, {})) ucx_.worker_destroy(worker);
}

void UcxWorker::close(const UcxEndpoint& peer, const WorkerHandle& worker) const {
  if (peer.endpoint == nullptr) return;
  ucp_request_param_t force{};
  force.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS;
  force.flags = UCP_EP_CLOSE_FLAG_FORCE;
  void* request = ucx_.ep_close_nbx(peer.endpoint, &force);
  if (!UCS_PTR_IS_PTR(request)) return;
  const Clock::time_point deadline = deadline_after(Seconds{0.1});
  while (ucx_.request_check_status(request) == UCS_INPROGRESS && Clock::now() < deadline) {
    if (ucx_.worker_progress(worker.get()) == 0)
      std::this_thread::sleep_for(std::chrono::microseconds{50});
  }
  ucx_.request_free(request);
}

int UcxWorker::add_peer(std::vector<std::byte> address) {
  const auto is_free = [](const UcxRemoteWorker& each) { return each.address.empty(); };
  const auto peer = static_cast<int>(std::ranges::find_if(peers_, is_free) - peers_.begin());
  if (peer == std::ssize(peers_)) peers_.emplace_back();
  peers_[peer].address = std::move(address);
  return peer;
}

void UcxWorker::disconnect(int peer) {
  close(peers_[peer].out, sender_);
  peers_[peer].out.endpoint = nullptr;
}

bool UcxWorker::progress() {
  const bool received = ucx_.worker_progress(receiver_.get()) != 0;
  // With no send under way, all that the other worker can find is a connection that has broken.
  constexpr unsigned polls_between_checks = 16;
  const bool is_due =
      sends_under_way_ > 0 || (!received && ++idle_polls_ % polls_between_checks == 0);
  const bool sent = is_due && ucx_.worker_progress(sender_.get()) != 0;
  return received || sent;
}

void UcxWorker::append_address(std::vector<std::byte>& bytes, const WorkerHandle& worker) const {
  ucp_address_t* address = nullptr;
  std::size_t length = 0;
  ucx_.check(ucx_.worker_get_address(worker.get(), &address, &length), "give its address");
  const auto* first = reinterpret_cast<const std::byte*>(address);
  bytes.insert(bytes.end(), first, first + length);
  ucx_.worker_release_address(worker.get(), address);
}

// Over RDMA the sending worker's follows the receiving worker's, and each has half of the bytes.
std::vector<std::byte> UcxWorker::address() const {
  std::vector<std::byte> bytes;
  append_address(bytes, receiver_);
  if (!is_rdma_) return bytes;
  std::vector<std::byte> second;
  append_address(second, sender_);
  const std::size_t half = std::max(bytes.size(), second.size());
  bytes.resize(2 * half);
  std::ranges::copy(second, &bytes[half]);
  return bytes;
}

UcxRegistration UcxWorker::register_memory(std::span<std::byte> memory,
                                           ucs_memory_type_t type) const {
  ucp_mem_map_params_t params{};
  params.field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH |
                      UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE;
  params.address = memory.data();
  params.length = memory.size();
  params.memory_type = type;
  ucp_mem_h handle = nullptr;
  ucx_.check(ucx_.mem_map(context_, &params, &handle), "register memory");
  const auto unmap = [&ucx = ucx_, context = context_](ucp_mem_h handle) {
    ucx.mem_unmap(context, handle);
  };
  return {memory, type, {handle, unmap}};
}

ucp_request_param_t UcxWorker::params_for(std::span<const std::byte> data) const {
  ucp_request_param_t params = in_host_memory();
  for (const auto& [memory, type, handle] : registrations_) {
    if (std::less{}(data.data(), memory.data()) ||
        std::less{}(memory.data() + memory.size(), data.data() + data.size()))
      continue;
    params.memory_type = type;
    // UCX 1.12 takes no handle, and registers the memory again.
#if UCP_API_VERSION >= UCP_VERSION(1, 13)
    params.op_attr_mask |= UCP_OP_ATTR_FIELD_MEMH;
    params.memh = handle.get();
#endif
    break;
  }
  return params;
}

void UcxWorker::connect(UcxEndpoint& end, const WorkerHandle& from, int peer) {
  const std::vector<std::byte>& address = peers_[peer].address;
  const std::size_t offset = from == sender_ ? 0 : address.size() / 2;
  ucp_ep_params_t params{};
  params.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
                      UCP_EP_PARAM_FIELD_ERR_HANDLER;
  params.address = reinterpret_cast<const ucp_address_t*>(address.data() + offset);
  params.err_mode = UCP_ERR_HANDLING_MODE_PEER;
  params.err_handler = {[](void* end, ucp_ep_h, ucs_status_t status) {
                          static_cast<UcxEndpoint*>(end)->status = status;
                        },
                        &end};
  const ucs_status_t status = ucx_.ep_create(from.get(), &params, &end.endpoint);
  if (status != UCS_OK) end = {nullptr, status};
}

UcxOperation UcxWorker::send(int peer, std::uint64_t tag, std::span<const std::byte> data) {
  return start_send(peer, tag, data.data(), data.size(), params_for(data));
}

UcxOperation UcxWorker::send(int peer, std::uint64_t tag, std::span<const ucp_dt_iov_t> parts) {
  return start_send(peer, tag, parts.data(), parts.size(), of_datatype(ucp_dt_make_iov()));
}

UcxOperation UcxWorker::start_send(int peer, std::uint64_t tag, const void* buffer,
                                   std::size_t count, const ucp_request_param_t& params) {
  const UcxEndpoint& to = peers_[peer].out;
  if (to.status != UCS_OK) return {peer, nullptr, true};
  return note_start(peer, ucx_.tag_send_nbx(to.endpoint, buffer, count, tag, &params), true);
}

UcxOperation UcxWorker::receive(int peer, std::uint64_t tag, std::span<std::byte> data) {
  const ucp_request_param_t params = params_for(data);
  return note_start(
      peer, ucx_.tag_recv_nbx(receiver_.get(), data.data(), data.size(), tag, -1, &params), false);
}

UcxOperation UcxWorker::receive(std::uint64_t tag, UcxFragmentReader& reader) {
  static const ucp_request_param_t params = of_datatype(make_reader_datatype(ucx_));
  return note_start(-1, ucx_.tag_recv_nbx(receiver_.get(), &reader, 1, tag, -1, &params), false);
}

UcxOperation UcxWorker::note_start(int peer, void* request, bool sends) {
  if (UCS_PTR_IS_ERR(request)) {
    if (peer >= 0) peers_[peer].out.status = UCS_PTR_STATUS(request);
    return {peer, nullptr, true};
  }
  if (request == nullptr) return {peer};
  requests_.push_back(new (request) UcxRequest{requests_.size(), peer, sends});
  if (sends) ++sends_under_way_;
  return {peer, requests_.back()};
}

bool UcxWorker::has_ended(UcxOperation& operation) {
  if (operation.request == nullptr) return !operation.failed;
  const ucs_status_t status = ucx_.request_check_status(operation.request);
  if (status == UCS_INPROGRESS) return false;
  forget(operation);
  operation.failed = status != UCS_OK;
  if (operation.failed && operation.peer >= 0) peers_[operation.peer].out.status = status;
  return !operation.failed;
}

void UcxWorker::forget(UcxOperation& operation) {
  const auto [index, peer, sends] = *operation.request;
  requests_[index] = requests_.back();
  requests_[index]->index = index;
  requests_.pop_back();
  if (sends) --sends_under_way_;
  ucx_.request_free(std::exchange(operation.request, nullptr));
}

// Unlike the worker's flush, an endpoint's waits for the peer to have the data.
UcxOperation UcxWorker::flush(int peer) {
  const UcxEndpoint& to = peers_[peer].out;
  if (to.status != UCS_OK || to.endpoint == nullptr) return {peer};
  const ucp_request_param_t plain{};
  return note_start(peer, ucx_.ep_flush_nbx(to.endpoint, &plain), true);
}

std::optional<std::string> UcxWorker::connection_error(int peer) const {
  if (peers_[peer].out.status == UCS_OK) return std::nullopt;
  return ucx_.status_string(peers_[peer].out.status);
}

}  // namespace allfold::transport
