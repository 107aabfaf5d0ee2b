// A place in a stream's work.
#pragma once

#include "runtime/cuda/gpu.h"
#include "runtime/workspace_pool.h"

namespace detfuse {

class StreamMark final : public WorkspacePool::Fence {
 public:
  explicit StreamMark(const Gpu& gpu) : gpu_(gpu.shared_from_this()) {}
  /// Waits for the work before the mark.
  ~StreamMark() override;
  StreamMark(const StreamMark&) = delete;
  StreamMark& operator=(const StreamMark&) = delete;

  /// Moves the mark to the end of a stream that is not being captured.
  /// For these three, the GPU's context must be current.
  Status Set(cu::Stream stream);
  /// Makes the stream's later work follow the mark.
  Status Precede(cu::Stream stream) const;
  bool Reached() const override;

 private:
  std::shared_ptr<const Gpu> gpu_;
  cu::Event event_ = nullptr;
};

}  // namespace detfuse
