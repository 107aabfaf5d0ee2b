#include "absl/strings/str_format.h"
#include "codegen/cuda/nvrtc.h"
#include "runtime/artifact.h"
#include "tools/job.h"

namespace detfuse {
namespace {

// " (name)" for each module that belongs to a candidate.
std::vector<std::string> CandidatesOf(const Plan& plan) {
  std::vector<std::string> names(plan.modules.size());
  for (const Step& step : plan.steps) {
    for (const Variant& variant : step.variants) {
      for (const Launch& launch : variant.launches) {
        if (!variant.candidate.empty()) names[launch.module] = Cat(" (", variant.candidate, ")");
      }
    }
  }
  return names;
}

void AddEmbedding(const Path& folder, const std::string& name, std::string_view artifact,
                  Files& files) {
  constexpr size_t kBytesInLine = 32;
  const std::string head = "/* Written by `detfuse compile`. */\n";
  std::string source =
      Cat(head, "#include \"", name, ".h\"\n\nconst size_t ", name, "_size = ", artifact.size(),
          ";\n__attribute__((aligned(", kBufferAlignment, "))) const char ", name, "_bytes[] =");
  for (size_t i = 0; i < artifact.size(); i += kBytesInLine) {
    source += "\n\"";
    for (const unsigned char byte : artifact.substr(i, kBytesInLine))
      absl::StrAppendFormat(&source, "\\%o", byte);
    source += '"';
  }
  files.emplace_back(folder / (name + ".c"), source + ";\n");
  files.emplace_back(folder / (name + ".h"),
                     Cat(head, "#pragma once\n\n#include <stddef.h>\n\n#ifdef __cplusplus\n",
                         "extern \"C\" {\n#endif\n\n/* For detfuse_plan_load_memory. */\n",
                         "extern const char ", name, "_bytes[];\nextern const size_t ", name,
                         "_size;\n\n#ifdef __cplusplus\n}\n#endif\n"));
}

}  // namespace

Status CompileCommand(const Flags& flags) {
  ASSIGN_OR_RETURN(const Graph model, Load(flags));
  ASSIGN_OR_RETURN(std::vector<Device> devices, DevicesToCompileFor(flags));
  if (flags.archs.empty()) devices.resize(1);
  const bool has_artifact = !flags.options.all_candidates;
  const bool artifact_alone = IsArtifact(flags.output);
  if ((artifact_alone || !flags.embed.empty()) && !has_artifact) {
    return InvalidArgumentError(artifact_alone ? "-o FILE.dfa" : "--embed",
                                " needs an artifact, and --all-candidates writes none");
  }
  Request request = flags;
  request.options.assembly = !artifact_alone;
  ASSIGN_OR_RETURN(std::vector<Compiled> results, CompileForEach(request, devices, model));
  std::vector<Plan> plans;
  Files files;
  std::string summary;
  for (Compiled& compiled : results) {
    const bool cpu = compiled.plan.on_cpu();
    const std::string arch = ArchName(compiled.plan);
    const std::vector<std::string> candidates = CandidatesOf(compiled.plan);
    for (const Module& module : compiled.plan.modules) {
      if (artifact_alone || module.source.empty()) continue;
      const std::string stem = Cat(module.name, ".", arch);
      files.insert(files.end(), {{flags.output / (stem + (cpu ? ".ll" : ".cu")), module.source},
                                 {flags.output / (stem + (cpu ? ".s" : ".ptx")), module.assembly},
                                 {flags.output / (stem + (cpu ? ".o" : ".cubin")), module.binary}});
      const Resources used = ReadResources(module.log);
      summary +=
          cpu ? Cat(stem, ": ", module.binary.size(), " bytes\n")
          : module.log.empty()
              ? Cat(stem, ": prebuilt\n")
              : Cat(stem, ": ", used.registers, " registers, ", used.spill_bytes, " bytes spilled",
                    candidates[&module - compiled.plan.modules.data()], "\n");
      if (module.log.find("(C75") != std::string::npos) Note("warning: ", stem, ": ", module.log);
    }
    summary +=
        absl::StrFormat("%s: %d compiled and %d from the cache in %.0f ms\n", arch,
                        compiled.build.compiled, compiled.build.cached, compiled.milliseconds);
    plans.push_back(std::move(compiled.plan));
  }
  if (has_artifact) {
    std::string artifact = EncodeArtifact(plans);
    const Path path = artifact_alone ? flags.output : flags.output / "model.dfa";
    if (!flags.embed.empty()) AddEmbedding(path.parent_path(), flags.embed, artifact, files);
    summary += Cat(path.filename().string(), ": ", artifact.size(), " bytes, for ",
                   ArchNames(plans), "\n");
    files.emplace_back(path, std::move(artifact));
  } else {
    Note("no model.dfa is written with --all-candidates");
  }
  RETURN_IF_ERROR(WriteFiles(files));
  std::cout << summary;
  return {};
}

}  // namespace detfuse
