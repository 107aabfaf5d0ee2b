#include "ort/provider.h"

#include <detfuse/provider.h>

#include <algorithm>
#include <filesystem>
#include <list>
#include <span>

#include "base/names.h"
#include "ort/kernel.h"
#include "ort/model_writer.h"
#include "ort/settings.h"

namespace detfuse::ort {
namespace {

std::string NameOf(Ort::ConstNode node) {
  return node.GetName().empty() ? node.GetOutputs()[0].GetName() : node.GetName();
}

using Partition =
    std::unique_ptr<detfuse_division, v2::internal::Releaser<detfuse_division_release>>;

class Provider : public OrtEp {
 public:
  Provider(const OrtSessionOptions* session, std::optional<int> gpu, GpuMemory& memory,
           const OrtLogger* logger)
      : OrtEp{kApiVersion},
        settings_(OrThrow(Settings::Read(session))),
        site_{gpu, memory, settings_.threads, Ort::ConstSessionOptions(session).Clone(), logger} {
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
  Partition PartitionOf(Ort::ConstGraph graph) const {
    const std::vector<const char*> exclude = Terminated(settings_.exclude);
    DivisionOptions options;
    options.exclude = exclude.data();
    options.greedy = settings_.greedy;
    options.counts = 1;
    const WholeModel model = WriteModel(graph, !site_.gpu);
    std::vector<detfuse_file> files;
    files.reserve(model.files.size() + 1);
    for (const auto& [name, bytes] : model.files)
      files.push_back({name.c_str(), bytes.data(), bytes.size()});
    files.emplace_back();
    options.files = files.data();
    return Partition(v2::internal::Get<detfuse_division*>(
        detfuse_divide_for_onnxruntime, model.bytes.data(), model.bytes.size(), &options,
        site_.gpu ? DETFUSE_CUDA : DETFUSE_CPU));
  }

  // Parts are compiled here, since a failure after the claim would fail the session. ONNX Runtime
  // asks again after it inlines functions, and asks of each subgraph; 1.24 would give the fused
  // nodes of two answers the same names.
  void Claim(Ort::ConstGraph graph, OrtEpGraphSupportInfo* claims) {
    if (attached_ || settings_.fallback || graph.GetParentNode() != nullptr) return;
    kernels_.clear();
    const std::vector<Ort::ConstNode> all = graph.GetNodes();
    OrThrow(CheckPatterns(settings_.keep_fp32, ListOf(all, NameOf), "keep in fp32"));
    if (!settings_.precision && settings_.PrecisionOn(site_.gpu.has_value()) == DETFUSE_TF32) {
      site_.Log(ORT_LOGGING_LEVEL_INFO,
                "computing in tf32, as the CUDA provider does by default; if you turn its use_tf32 "
                "off, set the option precision to fp32");
    }
    const Partition partition = PartitionOf(graph);
    for (size_t i = 0; const char* reason = detfuse_division_reason(partition.get(), i); ++i)
      site_.Log(ORT_LOGGING_LEVEL_INFO, Cat("left ", reason));

    std::set<size_t> taken;
    for (size_t i = 0; const detfuse_part* part = detfuse_division_part(partition.get(), i); ++i) {
      const auto nodes = ListOf(std::span(part->nodes, part->node_count),
                                [&](size_t place) { return all[place]; });
      const std::string title =
          Cat("part ", i, ", of ", nodes.size(), " nodes from ", Quoted(NameOf(nodes[0])));
      try {
        Plan plan = CompilePart(*part, i, nodes);
        Plan guard(v2::internal::Get<detfuse_plan*>(detfuse_division_guard, partition.get(), i));
        std::vector<std::string> outputs;
        while (const detfuse_port* port = plan.output(outputs.size()))
          outputs.emplace_back(port->name);
        const Kernel& kernel =
            kernels_.emplace_back(title, std::move(plan), std::move(guard), nodes,
                                  WritePart(graph, nodes, outputs), site_);
        site_.Log(ORT_LOGGING_LEVEL_INFO, Cat("took ", title, ". ", kernel.plan().Explain()));
      } catch (const Error& error) {
        site_.Log(ORT_LOGGING_LEVEL_WARNING, Cat("left ", title, ": ", error.what()));
        continue;
      }
      const OrtNodeFusionOptions fusion{kApiVersion,
                                        /*drop_constant_initializers=*/false};
      const std::vector<const OrtNode*> raw(nodes.begin(), nodes.end());
      Ort::ThrowOnError(Ort::GetEpApi().EpGraphSupportInfo_AddNodesToFuse(claims, raw.data(),
                                                                          raw.size(), &fusion));
      for (const Ort::ConstNode& node : nodes) taken.insert(node.GetId());
    }
    ChooseLayouts(all, taken);
  }

  Plan CompilePart(const detfuse_part& part, size_t number,
                   const std::vector<Ort::ConstNode>& nodes) {
    std::vector<std::string> patterns = settings_.keep_fp32;
    std::erase_if(patterns, [names = ListOf(nodes, NameOf)](const std::string& pattern) {
      return std::ranges::none_of(names, std::bind_front(Matches, pattern));
    });
    const std::vector<const char*> disable = Terminated(settings_.disable),
                                   keep_fp32 = Terminated(patterns);
    const std::string dumps =
        std::filesystem::path(settings_.dump_dir.value_or("")) / Cat("part", number);
    CompileOptions options;
    options.log = {[](void* site, const char* message) {
                     static_cast<Site*>(site)->Log(ORT_LOGGING_LEVEL_WARNING, message);
                   },
                   &site_};
    options.device = site_.gpu ? DETFUSE_CUDA : DETFUSE_CPU;
    options.precision = settings_.PrecisionOn(site_.gpu.has_value());
    options.threads = settings_.threads;
    options.disable = disable.data();
    options.keep_fp32 = keep_fp32.data();
    options.tuning = OrNull(settings_.tuning);
    options.cache_dir = OrNull(settings_.cache_dir);
    options.dump_dir = settings_.dump_dir.value_or("").empty() ? nullptr : dumps.c_str();
    return Division::Compile(part, options);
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
      if (!Contains(fused.GetOutputs(), first, &Ort::ConstValueInfo::GetName)) continue;
      kernel.Attach(fused, channels_last_);
      return &kernel;
    }
    throw std::logic_error(Cat("no part was compiled for ", Quoted(fused.GetName())));
  }

  const Settings settings_;
  Site site_;
  std::list<Kernel> kernels_;
  std::set<std::string> channels_last_;
  bool attached_ = false;
};

}  // namespace

OrtEp* NewProvider(const OrtSessionOptions* session, std::optional<int> gpu, GpuMemory& memory,
                   const OrtLogger* logger) {
  return new Provider(session, gpu, memory, logger);
}

void DeleteProvider(OrtEp* provider) { delete static_cast<Provider*>(provider); }

}  // namespace detfuse::ort
