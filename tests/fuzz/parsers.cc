// libFuzzer's entry to each reader of files. `DETFUSE_FUZZ_FORMAT` picks one.
#include <cstring>

#include "codegen/tuning.h"
#include "frontend/npy.h"
#include "frontend/onnx/importer.h"
#include "frontend/onnx/partition.h"
#include "ir/text.h"
#include "ops/ops.h"
#include "runtime/artifact.h"
#include "runtime/cpu/executable.h"
#include "runtime/explanation.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

namespace detfuse {
namespace {

void Require(bool holds) {
  if (!holds) std::abort();
}

// What is read must print as a text that reads back the same.
void CheckPrints(const StatusOr<Graph>& graph) {
  if (!graph.ok()) return;
  WeightFile weights("weights");
  const std::string text = Print(*graph, weights);
  if (!weights.tensors().empty()) return;
  const StatusOr<Graph> again = Parse(text, Ops());
  if (!again.ok()) std::fputs(Cat(text, again.status().message(), "\n").c_str(), stderr);
  Require(again.ok() && Print(*again, weights) == text);
}

// Under the sanitizers, filling the usual limit would pass for a hang.
void ReadText(std::string_view bytes) { CheckPrints(Parse(bytes, Ops(), "/dev/null", 1 << 20)); }

void ReadOnnx(std::string_view bytes) {
  const StatusOr<Graph> graph = ImportOnnx(bytes, "/dev/null", {});
  if (!graph.ok()) PartitionOnnx(bytes, "/dev/null", {}).status().IgnoreError();
  CheckPrints(graph);
}

void ReadNpy(std::string_view bytes) {
  const StatusOr<Tensor> tensor = DecodeNpy(bytes);
  if (tensor.ok())
    Require(ToBytes(DecodeNpy(EncodeNpy(*tensor).value()).value()) == ToBytes(*tensor));
}

// The checksum would stop every mutation, so it is also tried with a right one. A plan that is read
// is then explained, linked and bound, as before a run.
void ReadArtifact(std::string_view bytes) {
  constexpr size_t kHeader = 32;
  DecodeArtifact(bytes).status().IgnoreError();
  if (bytes.size() < kHeader) return;
  std::string sealed(bytes);
  const uint64_t seal[] = {bytes.size() - kHeader,
                           XXH3_64bits(bytes.data() + kHeader, bytes.size() - kHeader)};
  std::memcpy(&sealed[kHeader - sizeof(seal)], seal, sizeof(seal));
  for (const Plan& plan : DecodeArtifact(sealed, true).value_or(std::vector<Plan>())) {
    Explain(plan);
    if (plan.on_cpu()) CpuExecutable::Load(plan).status().IgnoreError();
    const auto imagine = [](DType dtype, const Ints& shape) {
      return Tensor{dtype, shape, Evaluate(DenseStrides(ToShape(shape), Layout::kRowMajor), {}),
                    reinterpret_cast<std::byte*>(kBufferAlignment)};
    };
    std::vector<Tensor> inputs, outputs;
    for (const auto& [name, type] : plan.inputs) {
      Ints shape;
      for (const Dim& extent : type.shape) shape.push_back(extent.constant().value_or(8));
      inputs.push_back(imagine(type.dtype, shape));
    }
    for (const Ints& shape : OutputShapes(plan, inputs).value_or(std::vector<Ints>()))
      outputs.push_back(imagine(plan.outputs[outputs.size()].type.dtype, shape));
    if (const StatusOr<BoundPlan> bound = Bind(plan, inputs, outputs); bound.ok())
      LayOutWorkspace(plan, *bound);
  }
}

void ReadTuning(std::string_view bytes) {
  const StatusOr<Tuning> tuning = Tuning::Decode(bytes);
  if (tuning.ok()) Require(Tuning::Decode(tuning->Encode()).ok());
}

const std::map<std::string, void (*)(std::string_view)> kReaders = {
    {"dfir", ReadText},
    {"onnx", ReadOnnx},
    {"npy", ReadNpy},
    {"dfa", ReadArtifact},
    {"tuning", ReadTuning},
    {"safetensors",
     [](std::string_view bytes) { DecodeSafetensors(bytes).status().IgnoreError(); }}};

}  // namespace
}  // namespace detfuse

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  static const auto read = detfuse::kReaders.at(detfuse::Environment("DETFUSE_FUZZ_FORMAT"));
  read({reinterpret_cast<const char*>(data), size});
  return 0;
}
