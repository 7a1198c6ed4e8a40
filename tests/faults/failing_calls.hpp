// Makes one allocation or system call fail. The linker routes the library's calls through here.
#pragma once

namespace allfold::test {

/// This thread's `k`-th from now, counting from 1.
void fail_call(int k);
/// Ends that, and says whether the call was reached.
bool stop_failing();

/// Makes this thread's `recvmsg` report the end of the connection ahead of each message, as the
/// kernel may do ahead of the last.
void report_ends_early();

}  // namespace allfold::test
