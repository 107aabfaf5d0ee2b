// ONNX tensors and element types.
#pragma once

#include "frontend/onnx_proto.h"
#include "runtime/file.h"
#include "runtime/tensor.h"

namespace detfuse {

StatusOr<DType> ImportDType(int onnx_type);

class TensorImporter {
 public:
  /// `folder` holds the model's external data.
  explicit TensorImporter(Path folder) : folder_(std::move(folder)) {}

  StatusOr<Tensor> Import(const onnx::TensorProto& proto);

 private:
  StatusOr<std::string_view> ExternalBytes(const onnx::TensorProto& proto);

  Path folder_;
  std::map<std::string, std::string> files_;
};

}  // namespace detfuse
