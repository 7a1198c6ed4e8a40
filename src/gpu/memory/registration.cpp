#include "gpu/memory/registration.hpp"

#include <map>
#include <mutex>
#include <utility>

#include "gpu/memory/ipc_exporter.hpp"
#include "util/process.hpp"

namespace allfold::gpu {
namespace {

struct BufferRegistrations {
  std::mutex mutex;
  /// By identity.
  std::multimap<std::uint64_t, std::weak_ptr<const BufferRegistration>> all;
};

void forget_expired_registrations(std::uint64_t identity) {
  // A forked child has a table of its own.
  auto& registrations = per_process<BufferRegistrations>();
  const std::lock_guard lock(registrations.mutex);
  for (auto [entry, end] = registrations.all.equal_range(identity); entry != end;)
    entry = entry->second.expired() ? registrations.all.erase(entry) : std::next(entry);
}

}  // namespace

std::shared_ptr<const BufferRegistration> make_registration(std::uint64_t identity,
                                                            BufferRegistration registration) {
  std::shared_ptr<const BufferRegistration> made(new BufferRegistration(std::move(registration)),
                                                 [identity](const BufferRegistration* ended) {
                                                   forget_expired_registrations(identity);
                                                   IpcExporter::wake_all();
                                                   delete ended;
                                                 });
  auto& registrations = per_process<BufferRegistrations>();
  const std::lock_guard lock(registrations.mutex);
  registrations.all.emplace(identity, made);
  return made;
}

std::shared_ptr<const BufferRegistration> registration_of(std::uint64_t identity) {
  auto& registrations = per_process<BufferRegistrations>();
  const std::lock_guard lock(registrations.mutex);
  for (auto [entry, end] = registrations.all.equal_range(identity); entry != end; ++entry) {
    if (auto registration = entry->second.lock()) return registration;
  }
  return nullptr;
}

bool any_allocation_is_registered() {
  auto& registrations = per_process<BufferRegistrations>();
  const std::lock_guard lock(registrations.mutex);
  return !registrations.all.empty();
}

}  // namespace allfold::gpu
