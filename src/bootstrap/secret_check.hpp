// Ranks whose secrets differ look for each other in different places, so set-up alone would leave
// them waiting until the timeout. This check runs beside a set-up that is kept waiting, at a place
// that follows from the job's name alone. It can fail a set-up, but admits nobody to one.
#pragma once

#include <memory>
#include <string>

#include "bootstrap/credentials.hpp"
#include "bootstrap/rendezvous.hpp"
#include "core/settings.hpp"

namespace allfold::bootstrap {

class SecretCheck {
 public:
  /// `place` is where the rank is about to be set up.
  static std::unique_ptr<SecretCheck> start(const Credentials& credentials, const Rendezvous& place,
                                            const Settings& settings);

  SecretCheck() = default;
  SecretCheck(const SecretCheck&) = delete;
  SecretCheck& operator=(const SecretCheck&) = delete;
  virtual ~SecretCheck() = default;

  /// For the start of set-up, and each `inspection_period` until the ranks have met. It does not
  /// wait. Throws MismatchError.
  virtual void advance() = 0;
  /// What to add to a timeout if a caller with another secret was seen, or else nothing.
  [[nodiscard]] virtual std::string suspicion() const = 0;
};

}  // namespace allfold::bootstrap
