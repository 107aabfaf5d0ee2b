#include "runtime/cpu/isa.h"

#include "base/file.h"

namespace detfuse {
namespace {

bool Has(std::string_view feature) {
#ifdef __x86_64__
  if (feature == "x86-64-v3") return __builtin_cpu_supports("x86-64-v3") != 0;
  if (feature == "x86-64-v4") return __builtin_cpu_supports("x86-64-v4") != 0;
  if (feature == "+avxvnni") return __builtin_cpu_supports("avxvnni") != 0;
  if (feature == "+avx512vnni") return __builtin_cpu_supports("avx512vnni") != 0;
  return feature == "x86-64";
#else
  return feature == "generic";
#endif
}

// The row before one that has VNNI is the same without it.
const Cpu& Needed(const Cpu& cpu, bool uses_vnni) {
  return cpu.has_vnni() && !uses_vnni ? (&cpu)[-1] : cpu;
}

bool IsHere(const Cpu& cpu) {
  return Has(cpu.processor) && (!cpu.has_vnni() || Has(cpu.extension));
}

}  // namespace

const Cpu* FindCpu(std::string_view isa) {
  const Cpu* found = std::ranges::find(kCpus, isa, &Cpu::isa);
  return found == std::end(kCpus) ? nullptr : found;
}

const Cpu& HostCpu(const Cpu* cap) {
  const Cpu* best = std::ranges::find_if(kCpus, IsHere);
  for (const Cpu& cpu : kCpus) {
    if ((!cap || &cpu <= cap) && IsHere(cpu)) best = &cpu;
  }
  return *best;
}

StatusOr<const Cpu*> CapOfEnvironment() {
  const std::string name = Environment("DETFUSE_ISA");
  if (name.empty() || FindCpu(name)) return FindCpu(name);
  return InvalidArgumentError("DETFUSE_ISA is ", Quoted(name), ", but must be one of ", IsaNames());
}

StatusOr<const Plan*> ChooseCpuPlan(const std::vector<Plan>& plans, const Cpu* cap) {
  const Cpu& host = HostCpu(cap);
  const Plan* best = nullptr;
  const Cpu* nearest = nullptr;  // Of those that do not run, the one that asks least.
  for (const Plan& plan : plans) {
    const Cpu* cpu = FindCpu(plan.isa);
    if (!cpu) continue;
    const Cpu& needed = Needed(*cpu, plan.specific);
    if (IsHere(needed) && &needed <= &host) {
      if (!best || cpu > FindCpu(best->isa)) best = &plan;
    } else if (!nearest || std::pair(cpu->machine != host.machine, &needed) <
                               std::pair(nearest->machine != host.machine, nearest)) {
      nearest = &needed;
    }
  }
  if (best) return best;
  const std::string why = !nearest           ? "it has no plan for a CPU"
                          : IsHere(*nearest) ? Cat("DETFUSE_ISA or --isa allows only ", host.isa)
                          : nearest->machine != host.machine ? Cat("this CPU is ", host.machine)
                          : Has(nearest->processor)
                              ? "this CPU lacks the VNNI instructions"
                              : Cat("this CPU lacks the instructions of ", nearest->processor);
  return UnavailableError("the model was compiled for ", ArchNames(plans), ", and ", why,
                          "; compile it with --isa ", host.isa);
}

}  // namespace detfuse
