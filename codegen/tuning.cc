#include "codegen/tuning.h"

#include <nlohmann/json.hpp>

namespace detfuse {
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
  Tuning tuning;
  for (const auto& [name, gpu] : file.at("gpus").get_ref<const Json::object_t&>()) {
    Tuning::Gpu& known = tuning.gpus[name];
    gpu.at("arch").get_to(known.arch);
    for (const auto& [shape, choice] : gpu.at("winners").get_ref<const Json::object_t&>())
      known.tuned[shape] = {choice.at("kernel"), choice.at("microseconds")};
  }
  return tuning;
} catch (const Json::exception& error) {
  return InvalidArgumentError("it is damaged: ", error.what());
}

StatusOr<Tuning> Tuning::Read(const Path& path) {
  if (std::error_code error; !std::filesystem::exists(path, error)) return Tuning();
  ASSIGN_OR_RETURN(const std::string text, ReadFile(path));
  return Annotate(Decode(text), Cat("the tuning file ", path.string()));
}

std::string Tuning::Encode() const {
  Json all = Json::object();
  for (const auto& [name, gpu] : gpus) {
    Json tuned = Json::object();
    for (const auto& [shape, choice] : gpu.tuned)
      tuned[shape] = {{"kernel", choice.kernel}, {"microseconds", choice.microseconds}};
    all[name] = {{"arch", gpu.arch}, {"winners", tuned}};
  }
  const Json file = {{"format", kFormat}, {"version", kVersion}, {"gpus", all}};
  return file.dump(1, ' ', false, Json::error_handler_t::replace) + "\n";
}

TunedChoices Tuning::For(const std::string& name, int arch) const {
  TunedChoices tuned;
  for (const auto& [known, gpu] : gpus) {
    if (name.empty() ? gpu.arch == arch : known == name)
      tuned.insert(gpu.tuned.begin(), gpu.tuned.end());
  }
  return tuned;
}

}  // namespace detfuse
