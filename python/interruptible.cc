#include "interruptible.h"

#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <future>
#include <list>

namespace detfuse::python {
namespace {

namespace nb = nanobind;
using namespace std::chrono_literals;

struct Job {
  bool EndsWithin(std::chrono::milliseconds patience) const {
    return end.wait_for(patience) == std::future_status::ready;
  }
  bool Await(std::chrono::milliseconds patience) const {
    const nb::gil_scoped_release unlock;
    return EndsWithin(patience);
  }

  std::atomic<bool> cancelled = false;
  nb::object borrowed;
  std::future<void> end;  // Destroying it joins the thread.
};

int32_t IsCancelled(void* job) { return static_cast<Job*>(job)->cancelled; }

// Those that may still run. The GIL guards the list, and it outlives the interpreter.
std::list<std::shared_ptr<Job>>& Abandoned() {
  static auto* const jobs = new std::list<std::shared_ptr<Job>>;
  return *jobs;
}

void ForgetEnded() {
  Abandoned().remove_if([](const std::shared_ptr<Job>& job) { return job->EndsWithin(0ms); });
}

// A child would inherit whichever of LLVM's or NVRTC's locks the work holds.
void BeforeFork() {
  for (ForgetEnded(); !Abandoned().empty(); ForgetEnded())
    std::shared_ptr(Abandoned().front())->Await(1s);
}

// Python has finished. The libraries' destructors are next, and must not run under a compilation.
void AfterPython() {
  for (const std::shared_ptr<Job>& job : Abandoned()) {
    if (job->EndsWithin(500ms)) continue;
    const auto leave = [](int status, void*) {
      std::fflush(nullptr);
      _exit(status);
    };
    on_exit(leave, nullptr);  // The last to be registered runs first.
    return;
  }
}

}  // namespace

void RunInterruptibly(nb::handle borrowed, std::function<void(const detfuse_cancel&)> work) {
  ForgetEnded();
  // Python handles signals on the main thread alone. glibc 2.28 has no `gettid`.
  if (syscall(SYS_gettid) != getpid()) {
    const nb::gil_scoped_release unlock;
    return work({});
  }
  const auto job = std::make_shared<Job>();
  job->borrowed = nb::borrow(borrowed);
  // If no thread can start, the work is deferred.
  job->end = std::async(std::launch::async | std::launch::deferred, std::move(work),
                        detfuse_cancel{IsCancelled, job.get()});
  if (job->end.wait_for(0ms) == std::future_status::deferred) return job->end.get();
  while (!job->Await(50ms)) {
    if (PyErr_CheckSignals() == 0) continue;
    job->cancelled = true;
    Abandoned().push_back(job);
    if (job->Await(250ms)) Abandoned().remove(job);
    throw nb::python_error();
  }
}

void WatchExitAndFork() {
  Py_AtExit(AfterPython);
  nb::module_::import_("os").attr("register_at_fork")(nb::arg("before") =
                                                          nb::cpp_function(BeforeFork));
}

}  // namespace detfuse::python
