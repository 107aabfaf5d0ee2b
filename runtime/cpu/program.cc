#include "runtime/cpu/program.h"

namespace detfuse {

HostProgram::HostProgram(const Plan& plan,
                         const std::function<HostKernel(const Launch&)>& kernel_of)
    : lifetimes(plan.buffers.size()) {
  std::set<std::string> ports;
  std::unordered_map<std::string, Lifetime*> lifetime_of;
  for (size_t i = 0; i < plan.inputs.size(); ++i)
    inputs.push_back(dims.Symbol(*ports.insert(symbols::Input(i)).first, kAddresses));
  for (size_t i = 0; i < plan.outputs.size(); ++i)
    outputs.push_back(dims.Symbol(*ports.insert(symbols::Output(i)).first, kAddresses));
  for (size_t i = 0; i < plan.buffers.size(); ++i) {
    buffers.push_back(dims.Symbol(symbols::Buffer(i), kAddresses));
    lifetime_of[symbols::Buffer(i)] = &lifetimes[i];
  }
  for (const Count& count : plan.counts) {
    const Cell cell = dims.Symbol(count.symbol, kFirstCount + counts.size());
    counts.push_back({cell, ListOf(count.requirements, [&](const Condition& requirement) {
                        return std::pair(dims.Add(requirement.value), dims.Add(requirement.bound));
                      })});
  }
  shapes = ListOf(plan.outputs, [&](const Port& port) { return dims.AddList(port.type.shape); });

  std::set<std::string> guarded;
  for (const Step& step : plan.steps) {
    Calls calls{dims.Add(step.elements)};
    std::set<std::string> used;
    for (const Variant& variant : step.variants) {
      for (const Condition& test : variant.guard) {
        for (const Dim* side : {&test.value, &test.bound}) side->CollectSymbols(guarded);
      }
      calls.variants.push_back(ListOf(variant.launches, [&](const Launch& launch) {
        for (const Dim& argument : launch.arguments) argument.CollectSymbols(used);
        return Call{kernel_of(launch), dims.Add(launch.blocks), dims.AddList(launch.arguments)};
      }));
    }
    const int now = steps.size();
    for (const std::string& symbol : used) {
      if (const auto found = lifetime_of.find(symbol); found != lifetime_of.end())
        *found->second = {std::min(found->second->first, now), now};
    }
    steps.push_back(std::move(calls));
  }
  guards_addresses =
      std::ranges::any_of(ports, [&](const std::string& port) { return guarded.contains(port); });
}

}  // namespace detfuse
