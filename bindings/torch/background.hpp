// Work that runs on other threads than the caller's, and may let go of Python objects there.
#pragma once

#include <exception>
#include <functional>

#include "allfold/group.hpp"

namespace allfold::pytorch {

/// `task` gets a thread to itself, so it may wait for later tasks. It must not throw.
void in_background(std::function<void()> task);

/// `Request::on_done`, for a task that holds tensors.
void when_done(const Request& request, std::function<void(std::exception_ptr)> task);

/// Python is about to exit, and a thread that then asks for the GIL is killed. This waits briefly
/// for running tasks, and makes later ones keep what they hold. Call it without the GIL.
void prepare_for_exit();

}  // namespace allfold::pytorch
