// Makes one allocation or system call fail. The linker routes the library's calls through here.
#pragma once

namespace allfold::test {

/// This thread's `k`-th from now, counting from 1.
void fail_call(int k);
/// Ends that, and says whether the call was reached.
bool stop_failing();

}  // namespace allfold::test
