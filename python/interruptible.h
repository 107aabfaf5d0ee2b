// Long native work that Ctrl-C can interrupt.
#pragma once

#include <detfuse/detfuse.h>
#include <nanobind/nanobind.h>

#include <functional>

namespace detfuse::python {

/// Runs `work` without the GIL. If a signal's handler raises meanwhile, this cancels the work and
/// throws, and the work may end later. So `work` must not throw or touch Python, and must own all
/// that it refers to but `borrowed`, which is kept alive for it.
void RunInterruptibly(nanobind::handle borrowed, std::function<void(const detfuse_cancel&)> work);

/// Makes exiting and forking safe while such work is ending. Call it once.
void WatchExitAndFork();

}  // namespace detfuse::python
