// The constants too large to print, and the safetensors file that holds them.
#pragma once

#include "ir/graph.h"

namespace detfuse {

/// Collects weights while graphs are printed. Several graphs may share one.
class WeightFile {
 public:
  /// `path` is relative to the text's folder.
  explicit WeightFile(std::string path) : path_(std::move(path)) {}

  /// The key of `tensor`: an earlier one if that has the same elements, else one made from `hint`.
  std::string Add(const Tensor& tensor, const std::string& hint);

  const std::string& path() const { return path_; }
  const NamedTensors& tensors() const { return tensors_; }

 private:
  std::string path_;
  NamedTensors tensors_;
  absl::flat_hash_map<std::string, std::string> keys_;  // By address and type.
};

StatusOr<std::string> EncodeSafetensors(const NamedTensors& tensors);
StatusOr<NamedTensors> DecodeSafetensors(std::string_view bytes);

}  // namespace detfuse
