// NumPy's `.npy` files.
#pragma once

#include "runtime/tensor.h"

namespace detfuse {

/// Takes either byte order. A file in Fortran order gives a tensor with those strides. NumPy has no
/// bf16; two raw bytes (`V2`), as `ml_dtypes` saves it, stand for that.
StatusOr<Tensor> DecodeNpy(std::string_view bytes);

StatusOr<std::string> EncodeNpy(const Tensor& tensor);

}  // namespace detfuse
