// A part's own nodes on ONNX Runtime, for the calls that its plan must not answer.
#pragma once

#include <functional>
#include <mutex>

#include "ort/api.h"

namespace detfuse::ort {

class Fallback {
 public:
  /// In the options of a fallback's session, where the provider must take nothing.
  static constexpr char kMark[] = "detfuse.fallback";

  /// `host` has the options of the session that holds the part, and must outlive this.
  Fallback(std::string model, const Ort::SessionOptions& host)
      : model_(std::move(model)), host_(host) {}

  /// The first call opens it, once `add_weights` has completed the model. Null if ONNX Runtime
  /// cannot run these nodes at all.
  Ort::Session* session(const std::function<void(std::string&)>& add_weights);

 private:
  void Open(const std::string& model, Ort::SessionOptions options);

  const std::string model_;
  const Ort::SessionOptions& host_;
  std::once_flag opened_;
  Ort::Env env_{nullptr};
  Ort::Session session_{nullptr};
};

}  // namespace detfuse::ort
