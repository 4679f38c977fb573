#include "common/support.h"

#include <fcntl.h>
#include <signal.h>
#include <unistd.h>

#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <thread>

namespace emulator {
namespace {

std::string formatted(const char* format, va_list arguments) {
  char text[500];
  vsnprintf(text, sizeof text, format, arguments);
  return text;
}

// A single write keeps the lines of different processes apart.
void write_line(int descriptor, const std::string& text) {
  const std::string line = text + "\n";
  [[maybe_unused]] auto written = write(descriptor, line.data(), line.size());
}

}  // namespace

long variable(const char* name, long otherwise) {
  const char* value = getenv(name);
  return value && *value ? atol(value) : otherwise;
}

std::string text_variable(const char* name, const std::string& otherwise) {
  const char* value = getenv(name);
  return value ? value : otherwise;
}

void complain(const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  const std::string text = formatted(format, arguments);
  va_end(arguments);

  const std::string line = "emulator: " + text + " (pid " + std::to_string(getpid()) + ")";
  const std::string path = text_variable("EMULATOR_COMPLAINTS");
  const int file = open(path.c_str(), O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0600);
  if (file >= 0) {
    write_line(file, line);
    close(file);
  }
  write_line(STDERR_FILENO, line);
}

void trace(const char* format, ...) {
  static const bool is_on = variable("EMULATOR_TRACE", 0);
  if (!is_on) return;

  va_list arguments;
  va_start(arguments, format);
  const std::string text = formatted(format, arguments);
  va_end(arguments);

  char thread[16];
  pthread_getname_np(pthread_self(), thread, sizeof thread);
  const std::chrono::duration<double> now = Clock::now().time_since_epoch();
  char prefix[100];
  snprintf(prefix, sizeof prefix, "[%.3f pid %d %s] ", now.count(), getpid(),
           gettid() == getpid() ? "main" : thread);
  write_line(STDERR_FILENO, prefix + text);
}

void start_thread(const char* name, Task task) {
  sigset_t all;
  sigset_t before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  std::thread([name, task = std::move(task)] {
    pthread_setname_np(pthread_self(), name);
    task();
  }).detach();
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
}

}  // namespace emulator
