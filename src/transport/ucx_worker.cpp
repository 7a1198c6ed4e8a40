#include "transport/ucx_worker.hpp"

#include <mutex>
#include <thread>
#include <utility>

#include "bootstrap/connection.hpp"
#include "util/process.hpp"
#include "util/text.hpp"

#include "util/standard_descriptors.hpp"

namespace allfold::transport {
namespace {

ucp_request_param_t in_host_memory(std::uint32_t more = 0) {
  ucp_request_param_t params{};
  params.op_attr_mask = UCP_OP_ATTR_FIELD_MEMORY_TYPE | more;
  params.memory_type = UCS_MEMORY_TYPE_HOST;
  return params;
}

}  // namespace

UcxWorker::UcxWorker(const Ucx& ucx, const bootstrap::Devices& devices)
    : ucx_(ucx), sender_(make_worker(devices)), receiver_(make_worker(devices)) {}

UcxWorker::WorkerHandle UcxWorker::make_worker(const bootstrap::Devices& devices) const {
  ucp_worker_params_t params{};
  params.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE;
  params.thread_mode = UCS_THREAD_MODE_SERIALIZED;
  ucp_worker_h worker = nullptr;
  ucx_.check(ucx_.worker_create(ucx_.context(devices), &params, &worker), "make a worker");
  return {worker, ucx_.worker_destroy};
}

UcxWorker::~UcxWorker() {
  for (const auto& [request, worker] : requests_) {
    if (worker == receiver_.get()) ucx_.request_cancel(worker, request);
  }
  ucp_request_param_t force{};
  force.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS;
  force.flags = UCP_EP_CLOSE_FLAG_FORCE;
  for (const auto& [rank, peer] : peers_) {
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
  for (const auto& [request, worker] : requests_) ucx_.request_free(request);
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
  UcxEndpoint& to = peers_[peer];
  if (to.endpoint == nullptr && to.status == UCS_OK) connect(to, peer);
  if (to.status != UCS_OK) return {peer, nullptr, true};
  const ucp_request_param_t params = in_host_memory();
  return note_start(peer, ucx_.tag_send_nbx(to.endpoint, data.data(), data.size(), tag, &params),
                    sender_);
}

UcxOperation UcxWorker::receive(int peer, std::uint64_t tag, std::span<std::byte> data) {
  // Only a request tells the length in every release.
  const ucp_request_param_t params = in_host_memory(UCP_OP_ATTR_FLAG_NO_IMM_CMPL);
  return note_start(peer,
                    ucx_.tag_recv_nbx(receiver_.get(), data.data(), data.size(), tag, -1, &params),
                    receiver_);
}

UcxOperation UcxWorker::note_start(int peer, void* request, const WorkerHandle& worker) {
  if (UCS_PTR_IS_ERR(request)) {
    peers_[peer].status = UCS_PTR_STATUS(request);
    return {peer, nullptr, true};
  }
  if (request == nullptr) return {peer};
  requests_.emplace(request, worker.get());
  if (worker == sender_) ++sends_under_way_;
  return {peer, request};
}

bool UcxWorker::has_ended(UcxOperation& operation, std::size_t* bytes) {
  if (operation.request == nullptr) return !operation.failed;
  ucp_tag_recv_info_t facts{};
  const ucs_status_t status = bytes == nullptr
                                  ? ucx_.request_check_status(operation.request)
                                  : ucx_.tag_recv_request_test(operation.request, &facts);
  if (status == UCS_INPROGRESS) return false;
  if (bytes != nullptr) *bytes = facts.length;
  if (requests_.extract(operation.request).mapped() == sender_.get()) --sends_under_way_;
  ucx_.request_free(std::exchange(operation.request, nullptr));
  operation.failed = status != UCS_OK;
  if (operation.failed) peers_[operation.peer].status = status;
  return !operation.failed;
}

// Unlike the worker's flush, an endpoint's waits for the peer to have the data.
void UcxWorker::flush(const std::function<bool(int)>& is_worth_waiting) {
  const ucp_request_param_t plain{};
  std::vector<UcxOperation> flushes;
  for (const auto& [rank, peer] : peers_) {
    if (peer.status == UCS_OK && peer.endpoint != nullptr && is_worth_waiting(rank))
      flushes.push_back(note_start(rank, ucx_.ep_flush_nbx(peer.endpoint, &plain), sender_));
  }
  for (UcxOperation& flush : flushes) {
    while (!has_ended(flush) && !flush.failed && is_worth_waiting(flush.peer)) {
      if (!progress()) std::this_thread::sleep_for(std::chrono::microseconds{50});
    }
  }
}

std::optional<std::string> UcxWorker::connection_error(int peer) const {
  const auto found = peers_.find(peer);
  if (found == peers_.end() || found->second.status == UCS_OK) return std::nullopt;
  return ucx_.status_string(found->second.status);
}

}  // namespace allfold::transport
