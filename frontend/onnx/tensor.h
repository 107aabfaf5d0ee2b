// ONNX tensors and element types.
#pragma once

#include "base/file.h"
#include "frontend/onnx/proto.h"
#include "runtime/tensor.h"

namespace detfuse {

StatusOr<DType> ImportDType(int onnx_type);

class TensorImporter {
 public:
  /// `model` tells where external data are, as for `ReadFileBeside`, unless they are `lent`.
  TensorImporter(Path model, std::map<std::string, std::string_view> lent)
      : model_(std::move(model)), lent_(std::move(lent)) {}

  /// A float64 tensor becomes an i64 one with the same bits.
  StatusOr<Tensor> Import(const onnx::TensorProto& proto);

 private:
  StatusOr<Tensor> External(const onnx::TensorProto& proto, DType dtype, const Ints& shape);

  Path model_;
  std::map<std::string, std::string_view> lent_;
  std::map<std::string, std::string> files_;
};

}  // namespace detfuse
