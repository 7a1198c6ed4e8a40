#include "allfold/error.hpp"

namespace allfold {

void Error::raise() const {
  switch (kind_) {
    case ErrorKind::invalid_argument: throw InvalidArgumentError(what(), ranks_, call_);
    case ErrorKind::usage: throw UsageError(what(), ranks_, call_);
    case ErrorKind::mismatch: throw MismatchError(what(), ranks_, call_);
    case ErrorKind::peer_lost: throw PeerLostError(what(), ranks_, call_);
    case ErrorKind::timeout: throw TimeoutError(what(), ranks_, call_);
    case ErrorKind::aborted: throw AbortedError(what(), ranks_, call_);
    case ErrorKind::resource: throw ResourceError(what(), ranks_, call_);
    case ErrorKind::cuda: throw CudaError(what(), ranks_, call_);
  }
  throw Error(*this);
}

}  // namespace allfold
