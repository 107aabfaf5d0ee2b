#include "ir/weights.h"

#include <algorithm>
#include <cstring>
#include <nlohmann/json.hpp>

#include "absl/strings/ascii.h"

namespace detfuse {

std::string WeightFile::Add(const Tensor& tensor, const std::string& hint) {
  std::string& key = keys_[Cat(reinterpret_cast<uintptr_t>(tensor.data), tensor.dtype,
                               Bracketed(tensor.shape), Bracketed(tensor.strides))];
  if (!key.empty()) return key;
  // A key must be valid UTF-8, which a name need not be, and the format reserves `__metadata__`.
  const bool usable =
      !hint.empty() && !hint.starts_with("__") && std::ranges::all_of(hint, absl::ascii_isprint);
  key = usable ? hint : "weight";
  while (!tensors_.try_emplace(key, tensor).second) key += Cat(".", tensors_.size());
  return key;
}

StatusOr<std::string> EncodeSafetensors(const NamedTensors& tensors) {
  nlohmann::json header = nlohmann::json::object();
  std::string data;
  for (const auto& [key, tensor] : tensors) {
    ASSIGN_OR_RETURN(const std::string bytes, ToBytes(tensor));
    header[key] = {{"dtype", absl::AsciiStrToUpper(Cat(tensor.dtype))},
                   {"shape", tensor.shape},
                   {"data_offsets", {data.size(), data.size() + bytes.size()}}};
    data += bytes;
  }
  std::string text = header.dump();
  text.resize((text.size() + 7) / 8 * 8, ' ');
  const uint64_t length = text.size();
  return Cat(std::string_view(reinterpret_cast<const char*>(&length), sizeof(length)), text, data);
}

StatusOr<NamedTensors> DecodeSafetensors(std::string_view bytes) try {
  uint64_t length = 0;
  if (bytes.size() >= sizeof(length)) std::memcpy(&length, bytes.data(), sizeof(length));
  if (length == 0 || length > bytes.size() - sizeof(length)) {
    return InvalidArgumentError("it is cut short, or not a safetensors file");
  }
  const auto header = nlohmann::json::parse(bytes.substr(sizeof(length), length));
  const std::string_view data = bytes.substr(sizeof(length) + length);
  NamedTensors tensors;
  for (const auto& [key, entry] : header.items()) {
    if (key == "__metadata__") continue;
    const auto type_name = entry.at("dtype").get<std::string>();
    const auto dtype = FromName(kDTypes, absl::AsciiStrToLower(type_name));
    if (!dtype)
      return InvalidArgumentError(Quoted(key), " has the unsupported type ", Quoted(type_name));
    for (const char* list : {"shape", "data_offsets"}) {  // The library would cast a fraction.
      if (std::ranges::any_of(entry.at(list), &nlohmann::json::is_number_float))
        return InvalidArgumentError("the ", list, " of ", Quoted(key), " must hold integers");
    }
    const auto [begin, end] = entry.at("data_offsets").get<std::pair<uint64_t, uint64_t>>();
    if (begin > end || end > data.size())
      return InvalidArgumentError("it is cut short in ", Quoted(key));
    ASSIGN_OR_RETURN(tensors[key], Annotate(Tensor::FromBytes(*dtype, entry.at("shape").get<Ints>(),
                                                              data.substr(begin, end - begin)),
                                            Quoted(key)));
  }
  return tensors;
} catch (const nlohmann::json::exception& error) {
  return InvalidArgumentError("its header is damaged: ", error.what());
}

}  // namespace detfuse
