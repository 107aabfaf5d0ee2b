// The words of the `pixels` option.
#include <cmath>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "frontend/pixels.h"

namespace detfuse {
namespace {

using enum Pixels::Fit;
using Value = std::optional<std::string>;  // What follows a word's `=`.

constexpr int64_t kMaxSide = 1 << 16;

StatusOr<int64_t> ParseSide(const std::string& text) {
  int64_t side = 0;
  if (absl::SimpleAtoi(text, &side) && side >= 1 && side <= kMaxSide) return side;
  return InvalidArgumentError(Quoted(text), " is no whole number from 1 to ", kMaxSide);
}

StatusOr<float> ParseNumber(const std::string& text) {
  float number = 0;
  if (absl::SimpleAtof(text, &number) && std::isfinite(number)) return number;
  return InvalidArgumentError(Quoted(text), " is no finite number");
}

StatusOr<float> ParsePositive(const std::string& text) {
  ASSIGN_OR_RETURN(const float number, ParseNumber(text));
  if (std::isnormal(number) && number > 0) return number;
  return InvalidArgumentError(Quoted(text), " is not above 0");
}

StatusOr<float> ParsePixel(const std::string& text) {
  ASSIGN_OR_RETURN(const float number, ParseNumber(text));
  if (number >= 0 && number <= 255) return number;
  return InvalidArgumentError(Quoted(text), " is not from 0 to 255");
}

StatusOr<std::string> ParseName(const std::string& text) {
  if (text.empty()) return InvalidArgumentError("the name is empty");
  return text;
}

template <auto kParse>
StatusOr<Numbers> ParseList(const std::string& text) {
  return TryListOf(std::vector<std::string>(absl::StrSplit(text, ',')), kParse);
}

template <auto kField, auto kParse>
Status Set(const Value& value, Pixels& pixels) {
  if (!value) return InvalidArgumentError("it needs a value");
  ASSIGN_OR_RETURN(pixels.*kField, kParse(*value));
  return {};
}

template <auto kField, bool kTo = true>
Status Switch(const Value& value, Pixels& pixels) {
  pixels.*kField = kTo;
  return value ? InvalidArgumentError("it takes no value") : Status();
}

template <Pixels::Fit kFit>
Status SetFit(const Value& value, Pixels& pixels) {
  pixels.fit = kFit;
  if (!value) return {};
  const std::vector<std::string> sides = absl::StrSplit(*value, absl::MaxSplits('x', 1));
  ASSIGN_OR_RETURN(const Ints size, TryListOf(sides, ParseSide));
  pixels.size = {size.back(), size.front()};
  return {};
}

Status SetPlacement(const Value& value, Pixels& pixels) {
  return Set<&Pixels::placement, ParseName>(value.value_or("placement"), pixels);
}

constexpr Named<Status (*)(const Value&, Pixels&)> kWords[] = {
    {SetFit<kLetterbox>, "letterbox"},
    {SetFit<kResize>, "resize"},
    {Set<&Pixels::multiple, ParseSide>, "multiple"},
    {Switch<&Pixels::corner>, "corner"},
    {Switch<&Pixels::truncate>, "truncate"},
    {Set<&Pixels::pad, ParsePixel>, "pad"},
    {Switch<&Pixels::bgr_frames, false>, "rgb"},
    {Switch<&Pixels::bgr_frames>, "bgr"},
    {Switch<&Pixels::bgr_model>, "bgr_model"},
    {Set<&Pixels::range, ParsePositive>, "range"},
    {Set<&Pixels::mean, ParseList<ParseNumber>>, "mean"},
    {Set<&Pixels::std, ParseList<ParsePositive>>, "std"},
    {Set<&Pixels::input, ParseName>, "input"},
    {SetPlacement, "placement"}};

// A word that is given beside one of these replaces the preset's.
constexpr std::pair<std::string_view, std::string_view> kPresets[] = {
    {"imagenet", "mean=0.485,0.456,0.406,std=0.229,0.224,0.225"},
    {"yolox", "letterbox,corner,truncate,bgr_model,range=255"}};

// What starts as a number does goes on the list before it.
StatusOr<std::map<std::string, Value>> Split(std::string_view text) {
  std::map<std::string, Value> words;
  Value* last = nullptr;
  const std::vector<std::string> items = absl::StrSplit(Cat(text), ',', absl::SkipWhitespace());
  for (const std::string& untrimmed : items) {
    const std::string item = Cat(absl::StripAsciiWhitespace(untrimmed));
    if (last && *last && item.find_first_of("+-.0123456789") == 0) {
      **last += "," + item;
      continue;
    }
    const size_t at = item.find('=');
    const auto [entry, fresh] = words.try_emplace(item.substr(0, at));
    if (!fresh) return InvalidArgumentError(Quoted(entry->first), " is given twice");
    if (at != item.npos) entry->second = item.substr(at + 1);
    last = &entry->second;
  }
  return words;
}

Status CheckTogether(const std::map<std::string, Value>& words) {
  const auto has = [&](const char* word) { return words.contains(word); };
  constexpr std::pair<const char*, const char*> kRivals[] = {
      {"letterbox", "resize"}, {"rgb", "bgr"}, {"resize", "multiple"}};
  for (const auto& [one, other] : kRivals) {
    if (has(one) && has(other)) return InvalidArgumentError(one, " does not go with ", other);
  }
  if (has("truncate") && !has("letterbox")) return InvalidArgumentError("truncate needs letterbox");
  for (const char* word : {"corner", "pad"}) {
    if (has(word) && !has("letterbox") && !has("multiple"))
      return InvalidArgumentError(word, " needs letterbox or multiple");
  }
  return {};
}

}  // namespace

StatusOr<Pixels> ParsePixels(std::string_view text) {
  ASSIGN_OR_RETURN(auto words, Split(text));
  std::vector<std::string> known = NamesIn(kWords);
  std::string presets;
  for (const auto& [name, meaning] : kPresets) {
    const auto given = words.extract(known.emplace_back(name));
    if (!given) continue;
    if (given.mapped()) return InvalidArgumentError(name, ": it takes no value");
    words.merge(*Split(meaning));
    presets += Cat(" (", name, " is ", meaning, ")");
  }
  Pixels pixels;
  for (const auto& [word, value] : words) {
    const auto set = FromName(kWords, word);
    if (!set)
      return InvalidArgumentError("there is no word ", Quoted(word), "; there are ",
                                  Join(known, ", "));
    RETURN_IF_ERROR(Annotate((*set)(value, pixels), word));
  }
  if (const Status clash = CheckTogether(words); !clash.ok())
    return InvalidArgumentError(clash.message(), presets);
  return pixels;
}

}  // namespace detfuse
