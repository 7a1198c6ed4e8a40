#include "transport/ucx_worker.hpp"

#include <limits>
#include <mutex>
#include <thread>
#include <utility>

#include "bootstrap/connection.hpp"
#include "util/process.hpp"
#include "util/standard_descriptors.hpp"
#include "util/text.hpp"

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

UcxWorker::UcxWorker(const Ucx& ucx, const bootstrap::Devices& devices, int ranks)
    : ucx_(ucx), sender_(make_worker(devices)), receiver_(make_worker(devices)), peers_(ranks) {}

UcxWorker::WorkerHandle UcxWorker::make_worker(const bootstrap::Devices& devices) const {
  ucp_worker_params_t params{};
  params.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE;
  params.thread_mode = UCS_THREAD_MODE_SERIALIZED;
  ucp_worker_h worker = nullptr;
  ucx_.check(ucx_.worker_create(ucx_.context(devices), &params, &worker), "make a worker");
  return {worker, ucx_.worker_destroy};
}

UcxWorker::~UcxWorker() {
  for (UcxRequest* request : requests_) {
    if (!request->sends) ucx_.request_cancel(receiver_.get(), request);
  }
  ucp_request_param_t force{};
  force.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS;
  force.flags = UCP_EP_CLOSE_FLAG_FORCE;
  for (const UcxEndpoint& peer : peers_) {
    if (peer.endpoint == nullptr) continue;
    void* request = ucx_.ep_close_nbx(peer.endpoint, &force);
    if (!UCS_PTR_IS_PTR(request)) continue;
    const Clock::time_point deadline = deadline_after(Seconds{0.1});
    while (ucx_.request_check_status(request) == UCS_INPROGRESS && Clock::now() < deadline) {
      if (ucx_.worker_progress(sender_.get()) == 0)
        std::this_thread::sleep_for(std::chrono::microseconds{50});
    }
    ucx_.request_free(request);
  }
  for (UcxRequest* request : requests_) ucx_.request_free(request);
  // UCX aborts if it cannot open a socket while it destroys a worker. One that nobody advances
  // moves no byte either, so it can wait for the next time.
  auto& [mutex, retired] = per_process<Guarded<std::vector<ucp_worker_h>>>();
  const std::lock_guard lock(mutex);
  retired.insert(retired.end(), {receiver_.release(), sender_.release()});
  if (!bootstrap::has_descriptors(2)) return;
  for (ucp_worker_h worker : std::exchange(retired, {})) ucx_.worker_destroy(worker);
}

bool UcxWorker::progress() {
  const bool received = ucx_.worker_progress(receiver_.get()) != 0;
  if (received) last_received_ = coarse_nanoseconds();
  // With no send under way, all that the other worker can find is a connection that has broken.
  constexpr unsigned polls_between_checks = 16;
  const bool is_due =
      sends_under_way_ > 0 || (!received && ++idle_polls_ % polls_between_checks == 0);
  const bool sent = is_due && ucx_.worker_progress(sender_.get()) != 0;
  return received || sent;
}

std::vector<std::byte> UcxWorker::address() const {
  ucp_address_t* address = nullptr;
  std::size_t bytes = 0;
  ucx_.check(ucx_.worker_get_address(receiver_.get(), &address, &bytes), "give its address");
  const auto* first = reinterpret_cast<const std::byte*>(address);
  std::vector<std::byte> copy(first, first + bytes);
  ucx_.worker_release_address(receiver_.get(), address);
  return copy;
}

void UcxWorker::connect(UcxEndpoint& peer, int rank) {
  keep_standard_descriptors_taken();
  ucp_ep_params_t params{};
  params.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
                      UCP_EP_PARAM_FIELD_ERR_HANDLER;
  params.address = reinterpret_cast<const ucp_address_t*>(addresses_[rank].data());
  params.err_mode = UCP_ERR_HANDLING_MODE_PEER;
  params.err_handler = {[](void* peer, ucp_ep_h, ucs_status_t status) {
                          static_cast<UcxEndpoint*>(peer)->status = status;
                        },
                        &peer};
  const ucs_status_t status = ucx_.ep_create(sender_.get(), &params, &peer.endpoint);
  if (status == UCS_OK) return;
  peer = {nullptr, status};
  bootstrap::require_descriptors(2, concat("connect to rank ", rank));
}

UcxOperation UcxWorker::send(int peer, std::uint64_t tag, std::span<const std::byte> data) {
  return start_send(peer, tag, data.data(), data.size(), in_host_memory());
}

UcxOperation UcxWorker::send(int peer, std::uint64_t tag, std::span<const ucp_dt_iov_t> parts) {
  return start_send(peer, tag, parts.data(), parts.size(), of_datatype(ucp_dt_make_iov()));
}

UcxOperation UcxWorker::start_send(int peer, std::uint64_t tag, const void* buffer,
                                   std::size_t count, const ucp_request_param_t& params) {
  UcxEndpoint& to = peers_[peer];
  if (to.endpoint == nullptr && to.status == UCS_OK) connect(to, peer);
  if (to.status != UCS_OK) return {peer, nullptr, true};
  return note_start(peer, ucx_.tag_send_nbx(to.endpoint, buffer, count, tag, &params), true);
}

UcxOperation UcxWorker::receive(int peer, std::uint64_t tag, std::span<std::byte> data) {
  const ucp_request_param_t params = in_host_memory();
  return note_start(
      peer, ucx_.tag_recv_nbx(receiver_.get(), data.data(), data.size(), tag, -1, &params), false);
}

UcxOperation UcxWorker::receive(int peer, std::uint64_t tag, UcxFragmentReader& reader) {
  static const ucp_request_param_t params = of_datatype(make_reader_datatype(ucx_));
  return note_start(peer, ucx_.tag_recv_nbx(receiver_.get(), &reader, 1, tag, -1, &params), false);
}

UcxOperation UcxWorker::note_start(int peer, void* request, bool sends) {
  if (UCS_PTR_IS_ERR(request)) {
    peers_[peer].status = UCS_PTR_STATUS(request);
    return {peer, nullptr, true};
  }
  if (request == nullptr) return {peer};
  requests_.push_back(new (request) UcxRequest{requests_.size(), sends});
  if (sends) ++sends_under_way_;
  return {peer, requests_.back()};
}

bool UcxWorker::has_ended(UcxOperation& operation) {
  if (operation.request == nullptr) return !operation.failed;
  const ucs_status_t status = ucx_.request_check_status(operation.request);
  if (status == UCS_INPROGRESS) return false;
  const auto [index, sends] = *operation.request;
  requests_[index] = requests_.back();
  requests_[index]->index = index;
  requests_.pop_back();
  if (sends) --sends_under_way_;
  ucx_.request_free(std::exchange(operation.request, nullptr));
  operation.failed = status != UCS_OK;
  if (operation.failed) peers_[operation.peer].status = status;
  return !operation.failed;
}

// Unlike the worker's flush, an endpoint's waits for the peer to have the data.
void UcxWorker::flush(const std::function<bool(int)>& is_worth_waiting) {
  const ucp_request_param_t plain{};
  std::vector<UcxOperation> flushes;
  for (int rank = 0; rank < std::ssize(peers_); ++rank) {
    const UcxEndpoint& peer = peers_[rank];
    if (peer.status == UCS_OK && peer.endpoint != nullptr && is_worth_waiting(rank))
      flushes.push_back(note_start(rank, ucx_.ep_flush_nbx(peer.endpoint, &plain), true));
  }
  for (UcxOperation& flush : flushes) {
    while (!has_ended(flush) && !flush.failed && is_worth_waiting(flush.peer)) {
      if (!progress()) std::this_thread::sleep_for(std::chrono::microseconds{50});
    }
  }
}

std::optional<std::string> UcxWorker::connection_error(int peer) const {
  if (peers_[peer].status == UCS_OK) return std::nullopt;
  return ucx_.status_string(peers_[peer].status);
}

}  // namespace allfold::transport
