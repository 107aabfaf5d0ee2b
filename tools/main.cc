// The `detfuse` command. Exit status: 0 done, 1 refused or failed, 2 wrong usage.
#include <CLI/CLI.hpp>

#include "absl/strings/str_split.h"
#include "codegen/cpu/backend.h"
#include "frontend/pixels.h"
#include "ir/lexer.h"
#include "tools/job.h"

namespace detfuse {
namespace {

using Words = std::vector<std::string>;

// A flag that may be repeated, each time with one `NAME=VALUE`.
template <class T, class Parse>
void AddAssignments(CLI::App& app, const std::string& flag, std::map<std::string, T>& values,
                    const std::string& form, const std::string& help, Parse parse) {
  const auto assign = [flag, &values, parse](const Words& words) {
    for (const std::string& word : words) {
      const size_t at =
          word.find('=');  // The first, since paths hold one more often than names do.
      if (at == word.npos) throw CLI::ValidationError(flag, Quoted(word) + " is not NAME=VALUE");
      if (!values.try_emplace(word.substr(0, at), parse(word.substr(at + 1))).second)
        throw CLI::ValidationError(flag, Quoted(word.substr(0, at)) + " is given twice");
    }
  };
  app.add_option_function<Words>(flag, assign, help)->type_name(form)->allow_extra_args(false);
}

template <class T>
T OrUsage(const char* flag, StatusOr<T> parsed) {
  if (!parsed.ok()) throw CLI::ValidationError(flag, Cat(parsed.status().message()));
  return *std::move(parsed);
}

void AddSharedFlags(CLI::App& app, Flags& flags) {
  CompileOptions& options = flags.options;
  app.add_option("MODEL", flags.model,
                 "An ONNX or .dfir file or, for run, bench and explain, a .dfa")
      ->required();
  const auto add_word = [&](const char* flag, auto& value, const auto& table, const char* help) {
    const auto set = [&](const std::string& word) { value = *FromName(table, word); };
    app.add_option_function<std::string>(flag, set, help)
        ->check(CLI::IsMember(NamesIn(table)))
        ->take_last();
  };
  add_word("--device", flags.device, kDeviceKinds,
           "Where to run; auto takes a GPU if there is one, else the CPU");
  add_word("--precision", options.precision, kPrecisions, "How to compute an fp32 model");
  // A verb that runs the model takes an instruction set as a cap on this machine's.
  const bool runs = !Contains(Words{"compile", "explain", "opt"}, app.get_name());
  const auto add_archs = [&, runs](const char* flag, const char* help) {
    const auto set = [&, runs, flag](const Words& words) {
      for (const std::string& word : words) {
        const Arch arch = OrUsage(flag, ParseArch(word));
        if (arch.cpu) flags.isa = arch.cpu;
        if (!(arch.cpu && runs) && !Contains(flags.archs, arch)) flags.archs.push_back(arch);
      }
      if (std::set(words.begin(), words.end()).size() > 1 && app.get_name() != "compile")
        throw CLI::ValidationError(flag, "only compile takes several");
    };
    return app.add_option_function<Words>(flag, set, help)->delimiter(',')->allow_extra_args(false);
  };
  add_archs("--arch", "The GPU to compile for or imitate")->type_name("sm_NN|NAME");
  add_archs("--isa", runs ? "The widest instruction set that the CPU may use"
                          : "The CPU's instruction set to compile for")
      ->check(CLI::IsMember(ListOf(kCpus, [](const Cpu& cpu) { return Cat(cpu.isa); })));
  app.add_option("--threads", options.threads, "Host threads; by default, one for each usable core")
      ->check(CLI::Range(1, 1024))
      ->take_last();
  app.add_flag_callback("--no-fuse", [&] { options.fuse = false; }, "One kernel for each op");
  app.add_flag("--native-edges", options.native_edges,
               "The plan's 4-D inputs and outputs are channels-last, in the working precision");
  app.add_option("--max-rewrites", options.max_rewrites, "Skip the rewrites after this many")
      ->check(CLI::NonNegativeNumber);
  app.add_option("--dump-dir", options.dump_dir,
                 "Write the IR after each pass, the plan, the kernels and a script that replays it")
      ->type_name("DIR");
  const auto add_list = [&](const char* flag, auto& values, const char* form, const char* help) {
    return app.add_option(flag, values, help)->type_name(form)->allow_extra_args(false);
  };
  add_list("--from", flags.load.from, "TENSOR,...", "Cut the model, with these tensors as inputs");
  add_list("--to", flags.load.to, "TENSOR,...", "Cut the model, with these tensors as its outputs");
  add_list("--exclude", options.exclude, "PATTERN", "Leave the nodes whose names match unfused");
  add_list("--keep-fp32", options.keep_fp32, "PATTERN",
           "Compute the nodes whose names match in fp32, whatever the precision");
  const auto disable = [&](const Words& words) {
    for (const std::string& word : words) {  // A node's name may hold commas.
      const size_t node = std::min(word.find('@'), word.size());
      Words rules = absl::StrSplit(word.substr(0, node), ',');
      rules.back() += word.substr(node);
      options.disable.insert(rules.begin(), rules.end());
    }
  };
  app.add_option_function<Words>("--disable", disable, "Turn off these rules, or one at one node")
      ->type_name("RULE,... or RULE@NODE")
      ->allow_extra_args(false);
  app.add_option("--tuning", flags.tuning, "The tuning file; by default, one in the cache folder")
      ->type_name("FILE");
  AddAssignments(app, "--shape", flags.load.shapes, "NAME=n,3,h,w", "Replace an input's shape",
                 [](const std::string& value) { return OrUsage("--shape", ParseShape(value)); });
  const auto set_pixels = [&](const std::string& words) {
    OrUsage("--pixels", ParsePixels(words));
    flags.load.pixels = words;
  };
  app.add_option_function<std::string>(
         "--pixels", set_pixels,
         "Take 8-bit HWC frames for the image, as in letterbox=640x640,bgr or resize,imagenet")
      ->type_name("WORD,...");
}

void AddPicture(CLI::App& explain, const char* flag, std::optional<Path>& file, const char* help) {
  const auto set = [&file](const CLI::results_t& words) {
    file = words.empty() || words[0] == "-" ? "" : words[0];
    return true;
  };
  explain.add_option(flag, set, Cat(help, ", to FILE or to standard output"))
      ->type_name("[FILE]")
      ->expected(0, 1)
      ->excludes("--json");
}

CLI::Option* AddShortlist(CLI::App& verb, Flags& flags) {
  return verb
      .add_option("--shortlist", flags.options.shortlist,
                  "Take a conv's N likeliest wgmma candidates and N others; 0 takes all")
      ->type_name("N")
      ->check(CLI::Range(0, 1000))
      ->capture_default_str();
}

void NoteFlagsThatAnArtifactIgnores(const CLI::App& verb, const Flags& flags) {
  const Words heeded = absl::StrSplit(
      "MODEL --device --arch --input --output-dir --json --separate-buffers --check -o --strides "
      "--profile --html --dot --isa --threads",
      ' ');
  for (const CLI::Option* option : verb.get_options()) {
    if (IsArtifact(flags.model) && option->count() > 0 && !Contains(heeded, option->get_name()))
      Note(option->get_name(), " has no effect on an artifact, which is compiled already");
  }
}

int Main(int argc, char** argv) {
  CLI::App app("Compiles object detectors, whole or in part, into CUDA and CPU kernels.",
               "detfuse");
  app.require_subcommand(1);
  Flags flags;
  flags.options.replay.command = std::filesystem::read_symlink("/proc/self/exe");
  Status (*command)(const Flags&) = nullptr;
  const auto verb = [&](const char* name, Status (*function)(const Flags&), const char* help) {
    CLI::App* sub =
        app.add_subcommand(name, help)->callback([&command, function] { command = function; });
    if (function != DoctorCommand && function != OpsCommand) AddSharedFlags(*sub, flags);
    return sub;
  };
  CLI::App* run = verb("run", RunCommand, "Run a model on .npy files");
  CLI::App* explain =
      verb("explain", ExplainCommand, "Show the kernels, and why anything did not fuse");
  CLI::App* bench = verb("bench", BenchCommand, "Time a model");
  CLI::App* opt = verb("opt", OptCommand, "Run passes and print the IR");
  CLI::App* compile = verb("compile", CompileCommand,
                           "Write model.dfa, and each kernel's source, assembly and binary");
  CLI::App* bisect = verb("bisect", BisectCommand, "Find the rewrite that changes the answer");
  CLI::App* reduce = verb("reduce", ReduceCommand, "Shrink a model while its fault remains");
  verb("ops", OpsCommand, "List the ONNX operators and the IR's ops, with their limits");
  verb("doctor", DoctorCommand, "Report on NVRTC, the driver, the GPUs and the CPU");
  for (CLI::App* sub : {run, explain, bench, bisect, reduce}) {
    sub->add_flag("--separate-buffers", flags.separate_buffers,
                  "Allocate each tensor alone, for memory checkers");
    AddAssignments(*sub, "--input", flags.inputs, "NAME=FILE.npy", "An input",
                   [](const std::string& path) { return Path(path); });
    AddAssignments(
        *sub, "--strides", flags.strides, "NAME=S,...[+OFFSET]",
        "Lay out an input or output with these strides, in elements",
        [](const std::string& text) { return OrUsage("--strides", ParsePlacement(text)); });
  }
  for (CLI::App* sub : {run, explain, bench}) {
    if (sub != run) sub->add_flag("--json", flags.json, "Print JSON");
    CLI::Option* tune = sub->add_flag(
        "--tune", flags.tune, "First check each conv's candidates and, on a GPU, keep the fastest");
    AddShortlist(*sub, flags)->needs(tune);
    sub->add_option("--candidate-log", flags.candidate_log,
                    "Append each candidate's predicted and measured time, as lines of JSON")
        ->type_name("FILE")
        ->needs(tune);
  }
  for (CLI::App* sub : {bisect, reduce}) {
    sub->add_option("--timeout", flags.timeout, "An attempt that takes longer is a hang")
        ->type_name("SECONDS")
        ->check(CLI::PositiveNumber)
        ->capture_default_str();
  }
  AddPicture(*explain, "--html", flags.html, "Write a page with the graphs, kernels and passes");
  AddPicture(*explain, "--dot", flags.dot, "Write the kernels' graph for Graphviz");
  bench->add_flag("--profile", flags.profile, "Also time each kernel");
  reduce->add_option("--test", flags.test, "COMMAND FILE exits 0 while the fault remains")
      ->type_name("COMMAND");
  reduce->add_option("-o", flags.output, "Write here, with the inputs beside it")
      ->type_name("FILE.dfir")
      ->required()
      ->check([](const std::string& name) {
        return name.ends_with(".dfir") ? "" : "it must end in .dfir";
      });
  run->add_option("--output-dir", flags.output, "Where to write OUTPUT.npy")
      ->type_name("DIR")
      ->required();
  run->add_flag("--check", flags.check, "Compare with --device ref");
  opt->add_option("--passes", flags.passes, "Passes to run, or none; all by default")
      ->type_name("a,b")
      ->delimiter(',')
      ->allow_extra_args(false);
  opt->add_option("-o", flags.output, "Write here, with the weights beside it")
      ->type_name("FILE.dfir");
  compile
      ->add_option("-o", flags.output, "A folder for everything, or a file for the artifact alone")
      ->type_name("DIR|FILE.dfa")
      ->required();
  CLI::Option* all = compile->add_flag("--all-candidates", flags.options.all_candidates,
                                       "Write every kernel that --tune would try");
  AddShortlist(*compile, flags)->needs(all);
  compile
      ->add_option("--embed", flags.embed, "Also write NAME.c and NAME.h, which hold the artifact")
      ->type_name("NAME")
      ->check([](const std::string& name) {
        return IsIdentifier(name) ? "" : "it is not a C identifier";
      });
  app.set_version_flag("--version", DETFUSE_VERSION);
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : 2;
  }
  NoteFlagsThatAnArtifactIgnores(*app.get_subcommands()[0], flags);
  const Sources::Scope sources;
  Status status = command(flags);
  if (!std::cout.flush()) status.Update(UnavailableError("cannot write to standard output"));
  if (!status.message().empty()) Note(status.message());
  return status.ok() ? 0 : 1;
}

}  // namespace
}  // namespace detfuse

int main(int argc, char** argv) {
  try {
    return detfuse::Main(argc, argv);
  } catch (const std::exception& error) {  // Above all, running out of memory.
    std::cerr << "detfuse: " << error.what() << "\n";
    return 1;
  }
}
