// A build step: `embed OUTPUT.cc NVRTC FILE...` writes the table behind `EmbeddedFiles`, with each
// `.cu` file compiled for the first architecture of every generation that NVRTC knows.
#include <iostream>
#include <list>

#include "absl/strings/str_format.h"
#include "base/file.h"
#include "codegen/cuda/nvrtc.h"
#include "ops/embedded.h"

namespace detfuse {
namespace {

std::string Entry(const std::string& name, std::string_view bytes) {
  std::string literal;
  for (const unsigned char byte : bytes) absl::StrAppendFormat(&literal, "\\%o", byte);
  return Cat("      {", Quoted(name), ", {\"", literal, "\", ", bytes.size(), "}},\n");
}

Status Embed(const std::vector<std::string>& words) {
  if (words.size() < 2) return InvalidArgumentError("usage: embed OUTPUT.cc NVRTC FILE...");
  ASSIGN_OR_RETURN(const Nvrtc nvrtc, Nvrtc::Open(words[1]));
  std::list<std::string> texts;
  DeviceFiles files;
  for (size_t i = 2; i < words.size(); ++i) {
    ASSIGN_OR_RETURN(texts.emplace_back(), ReadFile(words[i]));
    files[words[i]] = texts.back();
  }
  std::string table = Entry("nvrtc", Cat(nvrtc.version()));
  for (const auto& [path, text] : files) {
    table += Entry(path, text);
    if (!path.ends_with(".cu")) continue;
    int generation = 0;
    for (const int arch : nvrtc.archs()) {
      if (arch / 10 == generation || arch < 60) continue;
      Module module{path, InlineIncludes(text, files)};
      RETURN_IF_ERROR(nvrtc.Compile(module, arch));
      if (generation == 0) table += Entry(path + ".ptx", module.assembly);
      table += Entry(Cat(path, ".sm_", arch), module.binary);
      generation = arch / 10;
    }
  }
  return WriteFiles({{words[0], Cat("#include \"ops/embedded.h\"\n\n",
                                    "const detfuse::DeviceFiles& detfuse::EmbeddedFiles() {\n",
                                    "  static const DeviceFiles files = {\n", table,
                                    "  };\n  return files;\n}\n")}});
}

}  // namespace
}  // namespace detfuse

int main(int argc, char** argv) {
  const detfuse::Status status = detfuse::Embed({argv + 1, argv + argc});
  if (!status.ok()) std::cerr << status.message() << "\n";
  return status.ok() ? 0 : 1;
}
