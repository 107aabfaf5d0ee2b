// A part's own nodes on ONNX Runtime, for the calls that its plan must not answer.
#pragma once

#include "ort/api.h"

namespace detfuse::ort {

struct Fallback {
  /// In the options of a fallback's session, where the provider must take nothing.
  static constexpr char kMark[] = "detfuse.fallback";

  /// `host` has the options of the session that holds the part.
  Fallback(const std::string& model, const Ort::SessionOptions& host);

  Ort::Env env{ORT_LOGGING_LEVEL_WARNING, kName};  // The process has only one.
  Ort::Session session;  // Null if ONNX Runtime cannot run these nodes at all.
};

}  // namespace detfuse::ort
