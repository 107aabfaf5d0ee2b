// The flags and the calls for a random model.
#include <cmath>
#include <numbers>
#include <numeric>
#include <span>

#include "codegen/cpu/backend.h"
#include "ir/verifier.h"
#include "tests/fuzz/dice.h"
#include "tests/fuzz/generator.h"
#include "tools/debug/check.h"

namespace detfuse {
namespace {

void FillBox(Dice& dice, float* box) {
  for (const int axis : {0, 1}) {
    box[axis] =
        dice.OneIn(3) ? dice.Pick<float>({0, 0, -1, -2, -4, 1, 8, 16}) : dice.Between(-3, 14);
    box[axis + 2] =
        dice.OneIn(4) ? box[axis] + dice.Pick<float>({0, 0.5, 2, 8, 16, 28}) : dice.Between(14, 30);
  }
  if (dice.OneIn(4)) {  // On a threshold, or a last place to either side.
    const auto side = dice.Pick<float>({10, 20});
    box[0] = box[1] = 0;
    box[2] = side;
    box[3] = std::nextafter(side, dice.Pick<float>({0, side, 100}));
  } else if (dice.OneIn(5)) {
    const int64_t corner = dice.Below(4);
    box[corner] = dice.Pick<float>({NAN, INFINITY, -INFINITY, 1e4, -1e4, 40, -20});
  }
}

// The same box, by its centre and size, and turned.
void FillRotatedBox(Dice& dice, float* box) {
  constexpr float kPi = std::numbers::pi_v<float>;
  FillBox(dice, box);
  for (const int axis : {0, 1}) {
    box[axis + 2] -= box[axis];
    box[axis] += box[axis + 2] / 2;
  }
  box[4] = dice.OneIn(3) ? dice.Pick<float>({0, 0, kPi / 2, -kPi, 90, -180, 1e20, NAN})
                         : dice.Between(-100, 100);
}

// A rectangle of each image, in all channels.
void ZeroRegion(Dice& dice, const Tensor& map) {
  const int64_t top = dice.Below(map.shape[2]), bottom = top + 1 + dice.Below(map.shape[2]);
  const int64_t left = dice.Below(map.shape[3]), right = left + 1 + dice.Below(map.shape[3]);
  float* x = map.as<float>();
  ForEachIndex(map.shape, [&](const Ints& at) {
    if (at[2] >= top && at[2] < bottom && at[3] >= left && at[3] < right) *x = 0;
    ++x;
  });
}

Tensor Fill(Dice& dice, const RandomModel& model, const Port& port, const Bindings& sizes,
            int64_t images, DType working) {
  const Tensor wide = Tensor::Allocate(DType::kF32, Evaluate(port.type.shape, sizes)).value();
  const std::span values(wide.as<float>(), wide.size());
  const auto [kind, scale] = model.fillings.at(port.name);
  const auto image = [&] {
    return dice.OneIn(12) ? dice.Pick({-1, images}) : dice.Below(std::max<int64_t>(images, 1));
  };
  const bool coarse = dice.OneIn(3);  // Rich in ties and zeros.
  for (float& x : values) {
    x = kind == Filling::kImages
            ? image()
            : scale * (coarse ? (dice.Below(17) - 8) / 8.0f : dice.Between(-1, 1));
  }
  if (kind == Filling::kBoxes || kind == Filling::kRotatedBoxes) {
    for (size_t width = wide.shape.back(), row = 0; row < values.size(); row += width) {
      values[row] = image();
      if (kind == Filling::kBoxes) FillBox(dice, &values[row + width - 4]);
      if (kind == Filling::kRotatedBoxes) FillRotatedBox(dice, &values[row + width - 5]);
    }
  }
  const bool plain = kind == Filling::kValues && IsFloat(port.type.dtype) && !values.empty();
  if (plain && wide.rank() == 4 && dice.OneIn(4)) ZeroRegion(dice, wide);
  for (int64_t count = plain && dice.OneIn(4) ? 1 + dice.Below(2) : 0; count > 0; --count) {
    const int64_t at = dice.Below(values.size());
    const bool half = port.type.dtype == DType::kF16 || working == DType::kF16;
    values[at] =
        half ? dice.Pick<float>({100, -100, 1e3}) : dice.Pick<float>({100, -1e3, 1e4, 1e6, -1e9});
  }
  const bool spoils = plain && model.nans;
  for (int64_t count = spoils ? dice.Below(3) : 0; count > 0; --count) {
    const int64_t at = dice.Below(values.size());
    values[at] = model.infinities ? dice.Pick<float>({NAN, INFINITY, -INFINITY}) : NAN;
  }
  return Convert(wide, port.type.dtype).value();
}

// Axes in any order, with gaps, backwards, or off a vector's boundary.
Placement OddPlacement(Dice& dice, const Ints& shape, const Ints& usual) {
  Ints order(shape.size());
  std::iota(order.rbegin(), order.rend(), 0);
  if (!dice.OneIn(3))
    std::ranges::stable_sort(order, {}, [&](int64_t axis) { return usual[axis]; });
  if (!order.empty() && dice.OneIn(4)) std::swap(order[0], order[dice.Below(order.size())]);
  Placement placement{Ints(shape.size()), dice.Pick({0, 0, 0, 1, 1, 2, 4})};
  for (int64_t step = dice.OneIn(6) ? 2 : 1; const int64_t axis : order) {
    placement.strides[axis] = dice.OneIn(10) ? -step : step;
    step =
        step * std::max<int64_t>(shape[axis], 1) + (dice.OneIn(4) ? dice.Pick({1, 2, 8, step}) : 0);
  }
  return placement;
}

// Each value is jittered by the tolerance as a share of itself alone. An element then moves in
// proportion to the values that it is computed from, whatever lies elsewhere.
StatusOr<std::vector<Tensor>> WindowSlack(const Job& job, const Results& expected, int runs) {
  const auto tolerance = static_cast<float>(Tolerance(job.model, job.options.precision));
  ASSIGN_OR_RETURN(std::vector<Tensor> slack, Slack(job, expected, runs, tolerance / 2, 0));
  for (size_t i = 0; i < slack.size(); ++i) {
    ASSIGN_OR_RETURN(const Numbers wanted, ToVector<float>(expected.outputs[i]));
    for (float* allowed = slack[i].as<float>(); const float x : wanted)
      *allowed++ += std::isfinite(x) ? tolerance * std::abs(x) : 0;
  }
  return slack;
}

class CaseMaker {
 public:
  explicit CaseMaker(const RandomModel& model) : model_(model), dice_(~model.seed) {}

  void ChooseFlags(const std::string& device, const Path& folder) {
    flags_.device = *FromName(kDeviceKinds, device);
    flags_.separate_buffers = dice_.OneIn(2);
    CompileOptions& options = flags_.options;
    options.cache_dir = folder;
    options.dumps = false;
    options.threads = device == "cpu" && dice_.OneIn(4) ? 3 : 1;
    options.native_edges = dice_.OneIn(4);
    flags_.isa = &kCpus[dice_.Pick({1, 1, 2, 3, 4, 5, 5, 5})];
    if (device != "cpu") options.precision = Precision(dice_.Pick({0, 0, 0, 1, 2, 2, 2, 2, 3}));
    if (device == "sim")
      flags_.archs = {{static_cast<int>(dice_.Pick({75, 80, 80, 89, 90, 90, 90, 120})), false}};
    if (dice_.OneIn(8)) options.disable.emplace(Rules()[1 + dice_.Below(Rules().size() - 1)]);
    const Node& node =
        *std::next(model_.graph.nodes.begin(), dice_.Below(model_.graph.nodes.size()));
    if (dice_.OneIn(10) && node.computed() && !node.name.empty()) options.exclude = {node.name};
    if (device != "cpu" && dice_.OneIn(2)) PickCandidates(folder / "picked.json");
  }

  std::vector<Case> Run() && {
    Add(model_.sizes, false);
    Add(Resized(false), true);
    if (const Bindings sizes = Resized(true); sizes != model_.sizes) Add(sizes, dice_.OneIn(2));
    cases_.push_back(cases_[dice_.Below(2)].Clone());
    cases_.back().flags.options.fuse = false;
    return std::move(cases_);
  }

 private:
  void PickCandidates(const Path& file) {
    CompileOptions all = OptionsFor(flags_, DevicesToCompileFor(flags_).value()[0]).value();
    all.all_candidates = all.source_only = true;
    all.shortlist = 0;
    Tuning tuning;
    Tuning::Gpu& gpu = tuning.gpus[all.tuned_on] = {all.arch};
    const StatusOr<Compiled> compiled = Compile(model_.graph, all);
    if (!compiled.ok()) return;  // The cases will tell.
    for (const Step& step : compiled->plan.steps) {
      const Variant& variant = step.variants[dice_.Below(step.variants.size())];
      if (!variant.candidate.empty()) gpu.winners[step.shape] = {variant.candidate, 1};
    }
    if (WriteFiles({{file, tuning.Encode()}}).ok()) flags_.tuning = file;
  }

  // As many symbols changed as the model's requirements allow or, if `empty`, one made 0.
  Bindings Resized(bool empty) {
    const std::vector<Condition> requirements = Verify(model_.graph).value();
    std::set<std::string> symbols;
    for (const Port& port : model_.graph.InputPorts())
      Product(port.type.shape).CollectSymbols(symbols);
    Bindings sizes = model_.sizes;
    for (const std::string& symbol : symbols) {
      Bindings other = sizes;
      other[symbol] =
          empty ? 0 : dice_.Pick({1, sizes[symbol] + 1, std::max<int64_t>(sizes[symbol] - 1, 1)});
      if (dice_.OneIn(2) || !AlwaysHold(requirements, model_.graph, other)) continue;
      sizes = std::move(other);
      if (empty) break;
    }
    return sizes;
  }

  void Add(const Bindings& sizes, bool odd) {
    Case& made =
        cases_.emplace_back(Case{flags_, model_.graph.Clone(), NamedTensors(), 288, WindowSlack});
    const std::vector<Port> inputs = made.model.InputPorts(), outputs = made.model.OutputPorts();
    const int64_t images = inputs[0].type.shape[0].Evaluate(sizes);
    for (const Port& port : inputs)
      (*made.inputs)[port.name] =
          Fill(dice_, model_, port, sizes, images, WorkingType(flags_.options.precision));
    for (const std::vector<Port>* ports : {&inputs, &outputs}) {
      for (const auto& [name, type] : *ports) {
        const bool native = flags_.options.native_edges && type.rank() == 4 && IsFloat(type.dtype);
        const Ints shape = MostOf(type.shape, made.model, sizes);
        const Ints usual = StridesOf(shape, native ? Layout::kChannelsLast : type.layout);
        if (odd && !dice_.OneIn(3)) {
          made.flags.strides[name] = OddPlacement(dice_, shape, usual);
        } else if (type.layout != Layout::kRowMajor) {
          made.flags.strides[name] = {usual};
        }
      }
    }
  }

  const RandomModel& model_;
  Dice dice_;
  Flags flags_;
  std::vector<Case> cases_;
};

}  // namespace

std::vector<Case> MakeCases(const RandomModel& model, const std::string& device,
                            const Path& folder) {
  CaseMaker maker(model);
  maker.ChooseFlags(device, folder);
  return std::move(maker).Run();
}

}  // namespace detfuse
