// ONNX tensors and element types.
#pragma once

#include "base/file.h"
#include "frontend/onnx/proto.h"
#include "runtime/tensor.h"

namespace detfuse {

StatusOr<DType> ImportDType(int onnx_type);

class TensorImporter {
 public:
  /// `model` tells where external data are, as for `ReadFileBeside`.
  explicit TensorImporter(Path model) : model_(std::move(model)) {}

  /// A float64 tensor becomes an i64 one with the same bits.
  StatusOr<Tensor> Import(const onnx::TensorProto& proto);

 private:
  StatusOr<std::string_view> ExternalBytes(const onnx::TensorProto& proto);

  Path model_;
  std::map<std::string, std::string> files_;
};

}  // namespace detfuse
