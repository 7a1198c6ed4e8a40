// The signatures of the collective calls that move no data of the caller's. The ranks make them on
// the host, whatever their device, so to a back end they are all of one kind.
#pragma once

#include "core/signature.hpp"

namespace allfold {

inline constexpr Signature split_signature =
    Signature::make(CallKind::split, DataType::uint8, Op::sum, 0, 0);
inline constexpr Signature suspend_signature =
    Signature::make(CallKind::split, DataType::uint8, Op::sum, 1, 0);
inline constexpr Signature resume_signature =
    Signature::make(CallKind::split, DataType::uint8, Op::sum, 2, 0);

}  // namespace allfold
