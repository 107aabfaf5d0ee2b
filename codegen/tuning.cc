#include "codegen/tuning.h"

#include <climits>
#include <cmath>
#include <nlohmann/json.hpp>

namespace detfuse {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(TunedChoice, kernel, microseconds)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Tuning::Gpu, arch, winners)

namespace {

using Json = nlohmann::json;
constexpr char kFormat[] = "detfuse-tuning";
constexpr int kVersion = 1;

}  // namespace

StatusOr<Tuning> Tuning::Decode(std::string_view text) try {
  const Json file = Json::parse(text);
  if (file.at("format") != kFormat)
    return InvalidArgumentError("its format is not ", Quoted(kFormat));
  if (const auto version = file.at("version").get<double>(); version != kVersion) {
    return InvalidArgumentError("it has version ", version, ", and this detfuse reads version ",
                                kVersion);
  }
  for (const Json& gpu : file.at("gpus")) {  // The library would cast any number to an int.
    if (const double arch = gpu.at("arch"); std::abs(arch) > INT_MAX || arch != std::floor(arch))
      return InvalidArgumentError("it is damaged: there is no architecture ", arch);
  }
  return Tuning{file.at("gpus").get<std::map<std::string, Gpu>>()};
} catch (const Json::exception& error) {
  return InvalidArgumentError("it is damaged: ", error.what());
}

StatusOr<Tuning> Tuning::Read(const Path& path) {
  if (std::error_code error; !std::filesystem::exists(path, error)) return Tuning();
  ASSIGN_OR_RETURN(const std::string text, ReadFile(path));
  return Annotate(Decode(text), Cat("the tuning file ", path.string()));
}

std::string Tuning::Encode() const {
  const Json file = {{"format", kFormat}, {"version", kVersion}, {"gpus", gpus}};
  return file.dump(1, ' ', false, Json::error_handler_t::replace) + "\n";
}

TunedChoices Tuning::For(const std::string& name, int arch) const {
  TunedChoices tuned;
  for (const auto& [known, gpu] : gpus) {
    if (name.empty() ? gpu.arch == arch : known == name)
      tuned.insert(gpu.winners.begin(), gpu.winners.end());
  }
  return tuned;
}

}  // namespace detfuse
