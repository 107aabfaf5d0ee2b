#include "ort/provider.h"

#include <algorithm>
#include <filesystem>
#include <list>
#include <span>

#include "ort/kernel.h"
#include "ort/model_writer.h"

namespace detfuse::ort {
namespace {

std::vector<const char*> Terminated(const std::vector<std::string>& strings) {
  std::vector<const char*> list(strings.size() + 1);
  std::ranges::transform(strings, list.begin(), &std::string::c_str);
  return list;
}

const char* OrNull(const std::optional<std::string>& text) {
  return text ? text->c_str() : nullptr;
}

std::string NameOf(Ort::ConstNode node) {
  return node.GetName().empty() ? node.GetOutputs()[0].GetName() : node.GetName();
}

// In 1.23 a subgraph has no parent yet when it is offered. But a branch has no inputs, the body of
// a loop takes a count and a condition and gives a condition, and most read from outside.
bool IsNested(Ort::ConstGraph graph) {
  const auto has_type = [](const Ort::ConstValueInfo& value, ONNXTensorElementDataType type) {
    const Ort::ConstTypeInfo info = value.TypeInfo();
    return info.GetONNXType() == ONNX_TYPE_TENSOR &&
           info.GetTensorTypeAndShapeInfo().GetElementType() == type;
  };
  const auto reads_outside = [](const Ort::ConstNode& node) {
    return std::ranges::any_of(node.GetInputs(),
                               [](const auto& value) { return value && value.IsFromOuterScope(); });
  };
  const std::vector<Ort::ConstValueInfo> inputs = graph.GetInputs(), outputs = graph.GetOutputs();
  return graph.GetParentNode() != nullptr || inputs.empty() || outputs.empty() ||
         std::ranges::any_of(graph.GetNodes(), reads_outside) ||
         (inputs.size() >= 2 && has_type(inputs[0], ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64) &&
          has_type(inputs[1], ONNX_TENSOR_ELEMENT_DATA_TYPE_BOOL) &&
          has_type(outputs[0], ONNX_TENSOR_ELEMENT_DATA_TYPE_BOOL));
}

class Provider : public OrtEp {
 public:
  Provider(Settings settings, std::optional<int> gpu, GpuMemory& memory, const OrtLogger* logger)
      : OrtEp{kApiVersion},
        settings_(std::move(settings)),
        gpu_(gpu),
        memory_(memory),
        logger_(logger) {
    GetName = [](const OrtEp*) noexcept -> const char* { return kName; };
    GetCapability = [](OrtEp* self, const OrtGraph* graph, OrtEpGraphSupportInfo* claims) noexcept {
      return Catch([&] { static_cast<Provider*>(self)->Claim(Ort::ConstGraph(graph), claims); });
    };
    Compile = [](OrtEp* self, const OrtGraph**, const OrtNode** fused, size_t count,
                 OrtNodeComputeInfo** kernels, OrtNode**) noexcept {
      return Catch([&] {
        for (size_t i = 0; i < count; ++i)
          kernels[i] = static_cast<Provider*>(self)->Attach(Ort::ConstNode(fused[i]));
      });
    };
    ReleaseNodeComputeInfos = [](OrtEp*, OrtNodeComputeInfo**, size_t) noexcept {};
  }

 private:
  void Log(OrtLoggingLevel level, const std::string& message) const {
    const Ort::Status ignored(Ort::GetApi().Logger_LogMessage(
        logger_, level, Cat(kName, ": ", message).c_str(), "provider.cc", __LINE__, "Log"));
  }

  // Parts are compiled here, since a failure after the claim would fail the session. ONNX Runtime
  // asks again after it inlines functions, and asks of each subgraph; 1.23 and 1.24 would give the
  // fused nodes of two answers the same names.
  void Claim(Ort::ConstGraph graph, OrtEpGraphSupportInfo* claims) {
    if (attached_ || IsNested(graph)) return;
    kernels_.clear();
    const std::vector<const char*> exclude = Terminated(settings_.exclude);
    DivisionOptions options;
    options.exclude = exclude.data();
    options.greedy = settings_.greedy;
    const Division division(WriteModel(graph), options);
    for (size_t i = 0; const char* reason = division.reason(i); ++i)
      Log(ORT_LOGGING_LEVEL_INFO, Cat("left ", reason));

    const std::vector<Ort::ConstNode> all = graph.GetNodes();
    std::set<size_t> taken;
    for (size_t i = 0; const detfuse_part* part = division.part(i); ++i) {
      std::vector<const OrtNode*> nodes;
      for (const size_t place : std::span(part->nodes, part->node_count))
        nodes.push_back(all[place]);
      const std::string title = Cat("part ", i, ", of ", nodes.size(), " nodes from ",
                                    Quoted(NameOf(all[part->nodes[0]])));
      try {
        const Kernel& kernel =
            kernels_.emplace_back(CompilePart(*part, i, nodes), gpu_, memory_, settings_.threads);
        Log(ORT_LOGGING_LEVEL_INFO, Cat("took ", title, ". ", kernel.plan().Explain()));
      } catch (const Error& error) {
        Log(ORT_LOGGING_LEVEL_WARNING, Cat("left ", title, ": ", error.what()));
        continue;
      }
      const OrtNodeFusionOptions fusion{kApiVersion, /*drop_constant_initializers=*/true};
      Ort::ThrowOnError(Ort::GetEpApi().EpGraphSupportInfo_AddNodesToFuse(claims, nodes.data(),
                                                                          nodes.size(), &fusion));
      for (const OrtNode* node : nodes) taken.insert(Ort::ConstNode(node).GetId());
    }
    ChooseLayouts(all, taken);
  }

  Plan CompilePart(const detfuse_part& part, size_t number,
                   const std::vector<const OrtNode*>& nodes) {
    const std::vector<const char*> disable = Terminated(settings_.disable);
    const std::string dumps =
        std::filesystem::path(settings_.dump_dir.value_or("")) / Cat("part", number);
    CompileOptions options;
    options.log = {[](void* self, const char* message) {
                     static_cast<Provider*>(self)->Log(ORT_LOGGING_LEVEL_WARNING, message);
                   },
                   this};
    options.device = gpu_ ? DETFUSE_CUDA : DETFUSE_CPU;
    options.precision = settings_.PrecisionOn(gpu_.has_value());
    options.threads = settings_.threads;
    options.disable = disable.data();
    options.tuning = OrNull(settings_.tuning);
    options.cache_dir = OrNull(settings_.cache_dir);
    options.dump_dir = settings_.dump_dir.value_or("").empty() ? nullptr : dumps.c_str();
    Plan plan = Division::Compile(part, options);
    CheckInputs(plan, nodes);
    return plan;
  }

  // In 1.23 a fused node does not get what only the branches of an `If` read.
  static void CheckInputs(const Plan& plan, const std::vector<const OrtNode*>& nodes) {
    std::set<std::string> read;
    for (const OrtNode* node : nodes) {
      for (const auto& value : Ort::ConstNode(node).GetInputs())
        read.insert(value ? value.GetName() : "");
    }
    for (size_t i = 0; const detfuse_port* port = plan.input(i); ++i) {
      if (!read.contains(port->name))
        throw Error(DETFUSE_INVALID, Cat("only a branch reads ", Quoted(port->name)).c_str());
    }
  }

  // ONNX Runtime carries a map from part to part as mere bytes, so those may be channels-last as
  // the plans prefer. Not so one that is read by a part which then failed to compile.
  void ChooseLayouts(const std::vector<Ort::ConstNode>& all, const std::set<size_t>& taken) {
    channels_last_.clear();
    for (const Kernel& kernel : kernels_) {
      for (size_t i = 0; const detfuse_port* port = kernel.plan().output(i); ++i) {
        if (port->channels_last) channels_last_.insert(port->name);
      }
    }
    for (const Ort::ConstNode& node : all) {
      for (const auto& value : node.GetOutputs()) {
        if (value && value.IsGraphOutput()) channels_last_.erase(value.GetName());
      }
      if (taken.contains(node.GetId()) || node.GetOperatorType() == "Shape") continue;
      for (const auto& values : {node.GetInputs(), node.GetImplicitInputs()}) {
        for (const auto& value : values) channels_last_.erase(value ? value.GetName() : "");
      }
    }
  }

  Kernel* Attach(Ort::ConstNode fused) {
    attached_ = true;
    for (Kernel& kernel : kernels_) {
      const std::string first = kernel.plan().output(0)->name;
      if (std::ranges::count(fused.GetOutputs(), first, &Ort::ConstValueInfo::GetName) == 0)
        continue;
      kernel.Attach(fused, channels_last_);
      return &kernel;
    }
    throw std::logic_error(Cat("no part was compiled for ", Quoted(fused.GetName())));
  }

  const Settings settings_;
  const std::optional<int> gpu_;
  GpuMemory& memory_;
  const OrtLogger* const logger_;
  std::list<Kernel> kernels_;
  std::set<std::string> channels_last_;
  bool attached_ = false;
};

}  // namespace

OrtEp* NewProvider(Settings settings, std::optional<int> gpu, GpuMemory& memory,
                   const OrtLogger* logger) {
  return new Provider(std::move(settings), gpu, memory, logger);
}

void DeleteProvider(OrtEp* provider) { delete static_cast<Provider*>(provider); }

}  // namespace detfuse::ort
