// An ONNX file, and the nodes of it that lie between some tensors and others.
#pragma once

#include "base/file.h"
#include "frontend/onnx/proto.h"
#include "frontend/options.h"

namespace detfuse {

struct OnnxFile {
  onnx::ModelProto model;
  int opset = 0;
  Path path;  // Of the file or, if it is in memory, of the folder with its external data.
  mutable size_t imported = 0;  // How many times a rule was applied to one of its nodes.

  /// `bytes` must outlive it. Functions are written out, and each node follows those that it reads.
  /// A file that needs neither keeps its order.
  static StatusOr<OnnxFile> Parse(std::string_view bytes, const Path& path);
};

std::string NameOf(const onnx::NodeProto& proto);
/// `Conv node "stem"`.
std::string Describe(const onnx::NodeProto& proto);
/// A node's inputs, and the names that its subgraphs take from outside.
std::vector<std::string> NamesRead(const onnx::NodeProto& proto);

struct Cut {
  std::vector<std::string> inputs;            // The model's own, and then those of `from`.
  std::set<std::string> from;                 // Those that a node or an initializer defines.
  std::vector<const onnx::NodeProto*> nodes;  // What the outputs depend on, in the file's order.
  std::vector<std::string> outputs;

  /// With no `to`, the outputs are the model's. A cut drops the inputs that it does not read.
  static StatusOr<Cut> Make(const onnx::GraphProto& graph, const std::vector<std::string>& from,
                            const std::vector<std::string>& to);
};

}  // namespace detfuse
