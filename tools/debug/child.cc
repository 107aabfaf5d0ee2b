#include "tools/debug/child.h"

#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstring>
#include <iostream>

#include "absl/strings/escaping.h"
#include "absl/strings/str_split.h"
#include "base/file.h"

namespace detfuse {
namespace {

volatile sig_atomic_t interrupted = 0, running = 0;

// At most its last `limit` bytes.
std::string Contents(int file, off_t limit) {
  const off_t size = lseek(file, 0, SEEK_END);
  std::string bytes(std::clamp<off_t>(size, 0, limit), '\0');
  bytes.resize(std::max<ssize_t>(pread(file, bytes.data(), bytes.size(), size - bytes.size()), 0));
  return bytes;
}

// An exception must not unwind into the parent's code.
[[noreturn]] void BeChild(int seconds, int messages, int output,
                          const std::function<void(const Send&)>& body) noexcept {
  constexpr rlimit kNoCore = {0, 0};
  setrlimit(RLIMIT_CORE, &kNoCore);
  setpgid(0, 0);
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  for (const int stream : {STDOUT_FILENO, STDERR_FILENO}) dup2(output, stream);
  alarm(seconds);
  body([&](const std::string& message) {
    dprintf(messages, "%s\n", absl::CEscape(message).c_str());
  });
  _exit(0);
}

}  // namespace

void CatchInterrupts() {
  struct sigaction action = {};
  action.sa_flags = SA_RESETHAND;
  action.sa_handler = [](int) {
    interrupted = 1;
    if (running > 0) kill(running, SIGKILL);
  };
  for (const int signal : {SIGINT, SIGTERM}) sigaction(signal, &action, nullptr);
}

StatusOr<Ending> RunInChild(int seconds, const std::function<void(const Send&)>& body) {
  constexpr off_t kOutputBytes = 2000, kMessageBytes = 1 << 30;
  std::cout.flush();
  const Descriptor first(memfd_create("messages", MFD_CLOEXEC)),
      second(memfd_create("output", MFD_CLOEXEC));
  const int messages = first.number, output = second.number;
  const pid_t child = messages < 0 || output < 0 ? -1 : fork();
  if (child == 0) BeChild(seconds, messages, output, body);
  running = child;
  if (child > 0 && interrupted) kill(child, SIGKILL);
  int status = 0;
  if (child < 0 || TEMP_FAILURE_RETRY(waitpid(child, &status, 0)) < 0)
    return UnavailableError("cannot run a trial: ", std::strerror(errno));
  kill(-child, SIGKILL);  // Whatever it started.
  running = 0;
  if (interrupted) return UnavailableError("interrupted");

  Ending ending{.output = Contents(output, kOutputBytes)};
  if (WIFSIGNALED(status)) {
    ending.death = WTERMSIG(status) == SIGALRM ? kHang : strsignal(WTERMSIG(status));
  } else if (WEXITSTATUS(status) != 0) {
    ending.death = Cat("exit status ", WEXITSTATUS(status));
  }
  std::vector<std::string> lines = absl::StrSplit(Contents(messages, kMessageBytes), '\n');
  lines.pop_back();
  for (const std::string& line : lines) absl::CUnescape(line, &ending.messages.emplace_back());
  return ending;
}

}  // namespace detfuse
