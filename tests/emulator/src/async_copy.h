#pragma once

namespace emulator {

// Drops what a failed launch left in the queues of the first `thread_count` threads.
void forget_copies(int thread_count);

void expect_no_copies_in_flight();

}  // namespace emulator
