#include "compiler/dump.h"

#include <fnmatch.h>
#include <sys/stat.h>

#include <cstring>
#include <sstream>

#include "absl/strings/str_format.h"
#include "base/sources.h"
#include "compiler/flags.h"
#include "compiler/model.h"
#include "frontend/npy.h"
#include "ir/text.h"
#include "runtime/explanation.h"

namespace detfuse {
namespace {

namespace fs = std::filesystem;

constexpr char kScript[] = "replay.sh";
constexpr char kScriptHead[] = R"sh(#!/bin/sh
# Does it all again, in this folder. Arguments replace the verb and the model, and add flags:
#   ./replay.sh bisect 00-input.dfir
cd "$(dirname "$0")" || exit
unset DETFUSE_DUMP_DIR
)sh";

// Lists the files that a dump wrote, a hash and a name in each line.
constexpr char kManifest[] = ".detfuse-dump";

// Whether a later part of a dump may write a file of this name.
bool MayBeWrittenLater(const Path& name) {
  constexpr const char* kPatterns[] = {
      "[0-9][0-9]-*.dfir", "k[0-9]*_*.cu", "k[0-9]*_*.ptx", "k[0-9]*_*.log", "k[0-9]*_*.ll",
      "k[0-9]*_*.s",       "error.txt",    "plan.txt",      "timings.txt",   "weights.safetensors"};
  const auto matches = [&](const char* pattern) { return fnmatch(pattern, name.c_str(), 0) == 0; };
  // `compile -o` may share the folder. Its names have the architecture as another extension.
  return !name.stem().has_extension() && std::ranges::any_of(kPatterns, matches);
}

size_t Hash(const std::string& bytes) { return std::hash<std::string>()(bytes); }

// The files of the dump that is in `folder`, unless they have changed since.
std::set<Path> EarlierDump(const Path& folder) {
  const Sources::Scope no_sources;
  std::set<Path> names;
  std::istringstream manifest(ReadFile(folder / kManifest).value_or(""));
  size_t hash = 0;
  for (std::string line; manifest >> hash && std::getline(manifest.ignore(), line);) {
    const Path name = line, parent = name.parent_path();
    if (std::error_code error; (!parent.empty() && parent != "inputs") ||
                               !fs::is_regular_file(fs::symlink_status(folder / name, error)))
      continue;
    if (Hash(ReadFile(folder / name).value_or("")) == hash) names.insert(name);
  }
  return names;
}

// Files of two compilations would mislead. Nothing goes if any file of the user's is in the way.
Status RemoveEarlierDump(const Path& folder, const Files& first) {
  std::error_code error;
  std::set<Path> needed;
  for (fs::directory_iterator file(folder, error), end; !error && file != end;
       file.increment(error)) {
    if (MayBeWrittenLater(file->path().filename())) needed.insert(file->path().filename());
  }
  for (const auto& [name, bytes] : first) needed.insert(name);
  const std::set<Path> earlier = EarlierDump(folder);
  for (const Path& name : needed) {
    if (earlier.contains(name) || !fs::exists(fs::symlink_status(folder / name, error))) continue;
    return InvalidArgumentError(
        "a dump could overwrite ", (folder / name).string(),
        ", which is not as a dump left it; move it, or give the dump another folder");
  }
  const std::vector<Path> paths = ListOf(earlier, [&](const Path& name) { return folder / name; });
  RETURN_IF_ERROR(CheckWritable(paths));
  for (const Path& path : paths) fs::remove(path, error);
  return {};
}

// What `explain` leaves out: every variant's launches, and the memory.
std::string Details(const Plan& plan) {
  std::string text = "Launches:\n";
  for (const Step& step : plan.steps) {
    text += Cat("  ", step.name, step.after.empty() ? "" : ", after ",
                Join(step.after, ", ", [&](int i) { return plan.steps[i].name; }), "\n");
    for (const Variant& variant : step.variants) {
      text += Cat("    ", variant.description, "\n");
      for (const Condition& condition : variant.guard) text += Cat("      if ", condition, "\n");
      for (const Launch& launch : variant.launches) {
        text += Cat("      ", plan.modules[launch.module].name, ": ", launch.blocks,
                    plan.on_cpu() ? " items"
                                  : Cat(" blocks of ", launch.threads, " threads, with ",
                                        launch.shared_bytes, " dynamic shared bytes"),
                    "\n        (", Join(launch.arguments, ", "), ")\n");
      }
    }
  }
  text += Cat("Memory:\n  ", symbols::kConstants, ": ", plan.constant_bytes, " bytes\n");
  for (size_t i = 0; i < plan.buffers.size(); ++i) {
    const auto& [bytes, slot, scratch] = plan.buffers[i];
    text += Cat("  ", symbols::Buffer(i), ": ", bytes, " bytes in slot ", slot,
                scratch ? ", if a variant needs it" : "", "\n");
  }
  return text;
}

}  // namespace

void Dump::Add(const std::string& name, StatusOr<std::string> contents) {
  status_.Update(contents.status());
  if (wanted() && contents.ok() && !contents->empty())
    files_.emplace_back(name, *std::move(contents));
}

void Dump::AddGraph(const std::string& pass, const Graph& graph) {
  if (!wanted()) return;
  Graph named = graph.Clone();
  NameNodes(named);
  Add(absl::StrFormat("%02d-%s.dfir", graphs_++, pass), Print(named, weights_));
}

void Dump::AddReplay(const Graph& graph, const CompileOptions& options,
                     const std::vector<std::string>& passes) {
  if (!wanted()) return;
  const Replay& replay = options.replay;
  std::vector<std::string> words, call = replay.call_flags;
  if (options.cpu || !replay.device.empty())
    words.push_back("--device=" + (options.cpu ? "cpu" : replay.device));
  const bool named = options.gpu && !options.gpu->name.empty() && !options.portable;
  words.push_back(
      Cat(options.cpu ? "--isa=" : "--arch=", named ? Cat(options.gpu->name) : ArchName(options)));
  std::ranges::move(FlagsOf(graph, options), std::back_inserter(words));
  if (!options.tuned.empty()) {
    Add("tuning.json", Tuning{{{options.tuned_on, {options.arch, options.tuned}}}}.Encode());
    words.emplace_back("--tuning=tuning.json");
  }
  for (const auto& [name, tensor] : replay.inputs) {
    const std::string file = "inputs/" + TensorFileName(name);
    Add(file, EncodeNpy(tensor));
    call.push_back(Cat("--input=", name, "=", file));
  }
  const std::string default_verb =
      !passes.empty() ? Cat("opt 00-input.dfir --passes=", Join(passes, ","))
      : replay.inputs.empty()
          ? "compile 00-input.dfir -o replayed"
          : Cat("run 00-input.dfir --output-dir replayed", replay.check ? " --check" : "");
  Add(kScript,
      Cat(kScriptHead, "[ $# -gt 0 ] || set -- ", default_verb,
          "\n[ -n \"$DETFUSE\" ] || DETFUSE=", ShellCommand({replay.command}),
          "\nverb=$1\nshift\ncase $verb in opt | compile) ;; *) set -- ", ShellCommand(call),
          " \"$@\" ;; esac\n", "exec \"$DETFUSE\" \"$verb\" ", ShellCommand(words), " \"$@\"\n"));
}

void Dump::AddTimings(const PassReport& report) {
  std::string text;
  for (size_t i = 0; i < report.milliseconds.size(); ++i) {
    const auto& [pass, milliseconds] = report.milliseconds[i];
    absl::StrAppendFormat(&text, "%02d-%-16s %9.3f ms\n", i + 1, pass, milliseconds);
  }
  Add("timings.txt", std::move(text));
}

void Dump::AddPlan(const Plan& plan) {
  if (!wanted() || plan.outputs.empty()) return;
  Add("plan.txt", Explain(plan) + Details(plan));
  const bool cpu = plan.on_cpu();
  for (const Module& module : plan.modules) {
    Add(module.name + (cpu ? ".ll" : ".cu"), module.source);
    Add(module.name + (cpu ? ".s" : ".ptx"), module.assembly);
    Add(module.name + ".log", module.log);
  }
}

Status Dump::Commit(Files files) {
  if (written_.empty()) RETURN_IF_ERROR(RemoveEarlierDump(folder_, files));
  for (const auto& [name, bytes] : files) written_[name] = Hash(bytes);
  std::string manifest;
  for (const auto& [name, hash] : written_) manifest += Cat(hash, " ", name, "\n");
  files.emplace(files.begin(), kManifest, std::move(manifest));
  for (auto& [name, bytes] : files) name = folder_ / name;
  RETURN_IF_ERROR(WriteOwnFiles(files, true));
  std::error_code ignored;
  if (written_.contains(kScript))
    fs::permissions(folder_ / kScript, fs::perms::owner_exec, fs::perm_options::add, ignored);
  return {};
}

Status Dump::Write() {
  if (wanted() && !weights_.tensors().empty())
    Add(weights_.path(), EncodeSafetensors(weights_.tensors()));
  if (const Status status = wanted() ? Commit(std::exchange(files_, {})) : OkStatus();
      !status.ok()) {
    status_.Update(status);
    folder_.clear();
  }
  return asked_for_ ? status_ : OkStatus();
}

Dump::Dump(const CompileOptions& options)
    : folder_(options.dumps ? options.dump_dir : Path()), asked_for_(wanted()) {
  const Path root = Environment("DETFUSE_DUMP_DIR");
  if (asked_for_ || !options.dumps || root.empty()) return;
  std::error_code ignored;
  fs::create_directories(root, ignored);
  for (int number = 0; !wanted() && status_.ok(); ++number) {
    const Path numbered = root / absl::StrFormat("%03d", number);
    if (mkdir(numbered.c_str(), 0700) == 0) {
      folder_ = numbered;
    } else if (errno != EEXIST) {
      status_ = UnavailableError("cannot create ", numbered.string(), ": ", std::strerror(errno));
    }
  }
}

Status Dump::Finish(Status outcome, std::vector<std::string>& remarks) {
  if (!outcome.ok()) Add("error.txt", Cat(outcome.message(), "\n"));
  outcome.Update(Write());
  if (!asked_for_ && !status_.ok())
    remarks.push_back(Cat("nothing was dumped: ", status_.message()));
  return outcome;
}

}  // namespace detfuse
