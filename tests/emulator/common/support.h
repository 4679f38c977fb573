// What every part of the emulator uses: its variables, its reports and its threads.
#pragma once

#include <chrono>
#include <functional>
#include <mutex>
#include <string>

namespace emulator {

using Clock = std::chrono::steady_clock;
using Lock = std::unique_lock<std::mutex>;
using Task = std::function<void()>;

// Returns the number in an environment variable, or `otherwise` if the variable is not set.
long variable(const char* name, long otherwise);

// Returns the text in an environment variable, or `otherwise` if the variable is not set.
std::string text_variable(const char* name, const std::string& otherwise = "");

// Reports a fault of the job or a gap in the emulator. The line goes to stderr and to the file that
// EMULATOR_COMPLAINTS names, where it fails the test.
[[gnu::format(printf, 1, 2)]] void complain(const char* format, ...);

// Logs a call to stderr, if EMULATOR_TRACE was set when the process first used CUDA.
[[gnu::format(printf, 1, 2)]] void trace(const char* format, ...);

// Runs the task on a detached thread, which takes no signals.
void start_thread(const char* name, Task task);

}  // namespace emulator
