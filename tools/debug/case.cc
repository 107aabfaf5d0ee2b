#include "tools/debug/case.h"

#include "frontend/npy.h"

namespace detfuse {

Path InputPath(const Path& model, const std::string& name) {
  return model.parent_path() / Cat(model.stem().string(), ".", TensorFileName(name));
}

StatusOr<std::vector<Tensor>> Case::OrderedInputs() const {
  if (!inputs) return InvalidArgumentError("there are no inputs");
  return OrderInputs(model.InputPorts(), *inputs);
}

StatusOr<Job> Case::Prepare() const {
  Job job{flags, model};
  ASSIGN_OR_RETURN(job.inputs, OrderedInputs());
  ASSIGN_OR_RETURN(job.device, ChooseDevice(flags));
  if (job.device.kind == DeviceKind::kRef)
    return InvalidArgumentError("ref is the reference; choose another --device");
  ASSIGN_OR_RETURN(job.options, OptionsFor(flags, job.device));
  return job;
}

StatusOr<Case> LoadCase(const Flags& flags) {
  ASSIGN_OR_RETURN(const NamedTensors given, ReadInputs(flags));
  Case subject{flags};
  subject.flags.options.dumps = false;
  if (!flags.options.dump_dir.empty()) Note("trials are not dumped; give --dump-dir to run");
  ASSIGN_OR_RETURN(subject.model, Load(flags, given));
  const std::vector<Port> ports = subject.model.InputPorts();
  const StatusOr<std::vector<Tensor>> inputs = CompleteInputs(ports, subject.model, given);
  if (!inputs.ok() && !flags.test.empty() && given.empty()) return subject;
  RETURN_IF_ERROR(inputs.status());
  subject.flags = WithStridesOf(ports, *inputs, subject.flags);
  std::vector<Tensor> placed = *inputs;  // A mistake in the flags is no fault to hunt.
  RETURN_IF_ERROR(Place(placed, ports, flags.strides, false, true));
  subject.inputs.emplace();
  for (size_t i = 0; i < ports.size(); ++i) {
    ASSIGN_OR_RETURN((*subject.inputs)[ports[i].name], Convert((*inputs)[i], (*inputs)[i].dtype));
  }
  return subject;
}

std::string RunCommandFor(const Case& subject, const Path& path) {
  const Flags& flags = subject.flags;
  std::vector<std::string> words = {"detfuse", "run", path, "--check", "--output-dir=out"};
  if (flags.device != DeviceKind::kAuto) words.push_back(Cat("--device=", flags.device));
  for (const Arch& arch : flags.archs) words.push_back(Cat("--arch=", arch));
  if (flags.isa) words.push_back(Cat("--isa=", flags.isa->isa));
  if (!flags.tuning.empty()) words.push_back("--tuning=" + flags.tuning.string());
  std::ranges::move(FlagsOf(subject.model, flags.options), std::back_inserter(words));
  std::ranges::move(CallFlags(flags), std::back_inserter(words));
  for (const auto& [name, tensor] : subject.inputs.value_or(NamedTensors()))
    words.push_back(Cat("--input=", name, "=", InputPath(path, name).string()));
  return ShellCommand(words);
}

Status SaveCase(const Case& subject, const Path& path) {
  ASSIGN_OR_RETURN(Files files, SaveModel(subject.model, path));
  if (subject.inputs && subject.flags.test.empty()) {
    std::string command = RunCommandFor(subject, path.filename());
    std::ranges::replace_if(command, [](char c) { return c == '\n' || c == '\r'; }, '?');
    files[0].second.insert(0, Cat("// ", command, "\n"));
  }
  for (const auto& [name, tensor] : subject.inputs.value_or(NamedTensors())) {
    ASSIGN_OR_RETURN(std::string bytes, EncodeNpy(tensor));
    files.emplace_back(InputPath(path, name), std::move(bytes));
  }
  return WriteFiles(files);
}

}  // namespace detfuse
