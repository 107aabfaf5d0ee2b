#include "runtime/cpu/executable.h"

#include <map>
#include <span>

#include "absl/cleanup/cleanup.h"
#include "runtime/cpu/box_table.h"
#include "runtime/cpu/filter.h"
#include "runtime/cpu/linker.h"
#include "runtime/cpu/thread_pool.h"
#include "runtime/overlap.h"

namespace detfuse {
namespace {

// What one run holds.
struct Memory {
  WorkspacePool::Loan block;       // The workspace, and then each thread's scratch.
  std::vector<HostMemory> fenced;  // In place of that.
};

// What holds for all calls with the same shapes and strides.
struct Preparation {
  std::vector<Tensor> inputs, outputs;  // Of the first such call. They own nothing.
  std::vector<Choice> choices;          // Before any count is known.
  Workspace layout;
  int64_t scratch_bytes = kScratchHeaderBytes;
};

int64_t AddressOf(const void* data) { return reinterpret_cast<int64_t>(data); }

class CpuExecution final : public Execution {
 public:
  CpuExecution(const CpuExecutable& executable, Options options)
      : Execution(std::move(options)),
        executable_(executable.shared_from_this(), &executable),
        pool_(options_.threads, options_.team) {}

  Status Run(const std::vector<Tensor>& inputs, const std::vector<Tensor>& outputs) override;
  StatusOr<std::vector<Ints>> ResultShapes() const override;
  StatusOr<int64_t> InvalidBoxes() const override { return InvalidBoxesIn(counters_); }
  std::string Describe() const override {
    return Cat(pool_.size(), pool_.size() == 1 ? " thread" : " threads");
  }

 private:
  bool AreAlike(const std::vector<Tensor>& tensors, const std::vector<Tensor>& earlier) const;
  Status Prepare(const std::vector<Tensor>& inputs, const std::vector<Tensor>& outputs);
  Status Reserve(Memory& memory);
  void NameAddresses();
  Status Learn(int count);
  Status RunSteps();

  std::shared_ptr<const CpuExecutable> executable_;
  const Plan& plan_ = executable_->plan();
  const HostProgram& program_ = executable_->program();
  ThreadPool pool_;
  Ints counters_ = Ints(CountCounters(plan_));
  const char* failure_ = "no run has succeeded";

  std::optional<Preparation> prepared_;
  Ints cells_;  // The program's.
  std::vector<Task> tasks_;
  std::vector<std::byte*> scratch_;
};

// Whether `Bind` would say of them what it said of the earlier ones.
bool CpuExecution::AreAlike(const std::vector<Tensor>& tensors,
                            const std::vector<Tensor>& earlier) const {
  return std::ranges::equal(tensors, earlier, [&](const Tensor& a, const Tensor& b) {
    return a.dtype == b.dtype && a.shape == b.shape && a.strides == b.strides &&
           (a.data == b.data ||
            (a.data && AddressOf(a.data) % SizeOf(a.dtype) == 0 && !program_.guards_addresses));
  });
}

Status CpuExecution::Prepare(const std::vector<Tensor>& inputs,
                             const std::vector<Tensor>& outputs) {
  prepared_.reset();
  ASSIGN_OR_RETURN(bound_, Bind(plan_, inputs, outputs));
  const auto unowned = [](const Tensor& it) {
    return Tensor{it.dtype, it.shape, it.strides, it.data};
  };
  Preparation made{ListOf(inputs, unowned), ListOf(outputs, unowned), bound_.choices,
                   PackWorkspace(plan_, program_.lifetimes, bound_)};
  Bindings& bindings = bound_.bindings;
  for (size_t i = 0; i < plan_.steps.size(); ++i) {
    if (!made.choices[i].variant) continue;
    for (const Launch& launch : plan_.steps[i].variants[*made.choices[i].variant].launches) {
      const int64_t bytes = launch.scratch_bytes.Most(bindings, bound_.counts);
      made.scratch_bytes = std::max(made.scratch_bytes, bytes);
    }
  }
  made.scratch_bytes = *RoundUp(made.scratch_bytes, kScratchHeaderBytes).constant();
  bindings[symbols::kConstants] = AddressOf(plan_.constants.get());
  BindCounters(plan_, AddressOf(counters_.data()), bindings);
  cells_ = program_.dims.Start(bindings);
  program_.dims.Run(HostProgram::kSizes, cells_);
  prepared_ = std::move(made);
  return {};
}

Status CpuExecution::Reserve(Memory& memory) {
  const auto place = [&](size_t buffer, const std::byte* address) {
    cells_[program_.buffers[buffer]] = AddressOf(address);
  };
  scratch_.clear();
  if (options_.separate_buffers) {
    Ints sizes = bound_.buffer_bytes;
    sizes.insert(sizes.end(), pool_.size(), prepared_->scratch_bytes);
    for (size_t i = 0; i < sizes.size(); ++i) {
      ASSIGN_OR_RETURN(memory.fenced.emplace_back(),
                       Annotate(AllocateFenced(sizes[i]), "the workspace"));
      std::byte* address = memory.fenced.back().get();
      i < bound_.buffer_bytes.size() ? place(i, address) : scratch_.push_back(address);
    }
    return {};
  }

  // Threads share no page, or each would prefetch another's lines.
  const auto in_pages = [](int64_t bytes) { return SaturatingAdd(bytes, 4095) / 4096 * 4096; };
  const Workspace& layout = prepared_->layout;
  std::byte* given = callers_workspace_.data;
  if (given) RETURN_IF_ERROR(callers_workspace_.Holds(layout.bytes));
  const int64_t first = given ? 0 : in_pages(layout.bytes),
                stride = in_pages(prepared_->scratch_bytes);
  const int64_t bytes = SaturatingAdd(first, SaturatingMul(stride, pool_.size()));
  ASSIGN_OR_RETURN(memory.block, executable_->workspaces().Take(bytes, {}, AllocateHost));
  std::byte* own = memory.block->memory.get();
  for (size_t i = 0; i < layout.offsets.size(); ++i)
    place(i, (given ? given : own) + layout.offsets[i]);
  for (int i = 0; i < pool_.size(); ++i) scratch_.push_back(own + first + i * stride);
  return {};
}

// For a hook, which takes its symbols by name.
void CpuExecution::NameAddresses() {
  const auto name = [&](const std::vector<HostProgram::Cell>& cells, std::string (*symbol)(int)) {
    for (size_t i = 0; i < cells.size(); ++i) bound_.bindings[symbol(i)] = cells_[cells[i]];
  };
  name(program_.inputs, symbols::Input);
  name(program_.outputs, symbols::Output);
  name(program_.buffers, symbols::Buffer);
  for (const auto& [count, range] : bound_.counts) bound_.bindings[count] = range.most;
}

Status CpuExecution::Learn(int count) {
  const auto& [cell, sides] = program_.counts[count];
  const Count& named = plan_.counts[count];
  bound_.bindings[named.symbol] = cells_[cell] = counters_[count + 1];
  program_.dims.Run(HostProgram::kFirstCount + count, cells_);
  for (size_t i = 0; i < sides.size(); ++i) {
    const Condition known{
        {}, cells_[sides[i].first], named.requirements[i].relation, cells_[sides[i].second]};
    if (!known.Holds({})) return named.Learn(cells_[cell], bound_.bindings);
  }
  return {};
}

// The threads get all the steps up to the next count at once.
Status CpuExecution::RunSteps() {
  const auto run = [&] {
    pool_.Run(tasks_, scratch_);
    return OkStatus();
  };
  tasks_.clear();
  for (size_t i = 0; i < plan_.steps.size(); ++i) {
    const auto& [elements, variants] = program_.steps[i];
    Choice& choice = bound_.choices[i];
    if (const bool empty = cells_[elements] == 0; empty == choice.variant.has_value())
      choice = empty ? Choice() : prepared_->choices[i];
    if (choice.variant) {
      for (const auto& [kernel, items, arguments] : variants[*choice.variant])
        tasks_.push_back({kernel, cells_.data() + arguments, cells_[items]});
    }
    const Step& step = plan_.steps[i];
    const int count = plan_.counts.empty() ? -1 : step.count;
    if (!tasks_.empty() && (options_.around_step || count >= 0)) {
      RETURN_IF_ERROR(options_.around_step ? options_.around_step(*this, step, bound_.bindings, run)
                                           : run());
      tasks_.clear();
    }
    if (count >= 0) RETURN_IF_ERROR(Learn(count));
  }
  return run();
}

Status CpuExecution::Run(const std::vector<Tensor>& inputs, const std::vector<Tensor>& outputs) {
  failure_ = "the last run failed";
  if (!prepared_ || !AreAlike(inputs, prepared_->inputs) || !AreAlike(outputs, prepared_->outputs))
    RETURN_IF_ERROR(Prepare(inputs, outputs));
  RETURN_IF_ERROR(CheckApart(plan_, {}, outputs));
  if (const std::vector<size_t> overlapped = OverlappedInputs(inputs, outputs);
      !overlapped.empty()) {
    std::vector<Tensor> copies = inputs;
    for (const size_t i : overlapped) {
      const Type& type = plan_.inputs[i].type;
      ASSIGN_OR_RETURN(copies[i], Copy(inputs[i], type.dtype, type.layout));
    }
    return Run(copies, outputs);
  }
  std::ranges::fill(counters_, 0);

  Memory memory;
  const absl::Cleanup give_back = [&] {
    executable_->workspaces().Return(std::move(memory.block));
  };
  RETURN_IF_ERROR(Reserve(memory));
  for (size_t i = 0; i < inputs.size(); ++i) cells_[program_.inputs[i]] = AddressOf(inputs[i].data);
  for (size_t i = 0; i < outputs.size(); ++i)
    cells_[program_.outputs[i]] = AddressOf(outputs[i].data);
  program_.dims.Run(HostProgram::kAddresses, cells_);
  if (options_.around_step) NameAddresses();
  // Before, since a kernel would die on a file that is cut short, and after, for its results.
  if (plan_.check_constants) RETURN_IF_ERROR(plan_.check_constants());
  RETURN_IF_ERROR(RunSteps());
  if (plan_.check_constants) RETURN_IF_ERROR(plan_.check_constants());
  RETURN_IF_ERROR(CheckIndices(counters_));
  failure_ = nullptr;
  return {};
}

StatusOr<std::vector<Ints>> CpuExecution::ResultShapes() const {
  if (failure_) return InvalidArgumentError(failure_);
  std::vector<Ints> shapes;
  for (size_t i = 0; i < plan_.outputs.size(); ++i) {
    const auto first = cells_.begin() + program_.shapes[i];
    shapes.emplace_back(first, first + plan_.outputs[i].type.rank());
  }
  return shapes;
}

}  // namespace

const HostKernels& CpuExecutable::HandWrittenKernels() {
  static const HostKernels kAll = [] {
    HostKernels all = {{"order_boxes", cpu::OrderBoxes},
                       {"pack_filter", cpu::PackFilter},
                       {"roi_align", RoiAlignOnHost},
                       {"weigh_boxes", cpu::WeighBoxes}};
    for (const auto family : {SelectionKernels, MaskKernels}) all.merge(family());
    return all;
  }();
  return kAll;
}

StatusOr<std::shared_ptr<const CpuExecutable>> CpuExecutable::Load(Plan plan) {
  std::vector<ObjectFile> objects;
  std::map<int, size_t> object_of;  // By module.
  for (const Step& step : plan.steps) {
    for (const Variant& variant : step.variants) {
      for (const Launch& launch : variant.launches) {
        const std::string& binary = plan.modules[launch.module].binary;
        if (binary.empty() && !HandWrittenKernels().contains(launch.entry)) {
          return UnavailableError("the plan needs the kernel ", Quoted(launch.entry),
                                  ", which this detfuse lacks; update detfuse");
        }
        if (!binary.empty() && object_of.emplace(launch.module, objects.size()).second)
          objects.push_back({binary, launch.entry});
      }
    }
  }
  ASSIGN_OR_RETURN(HostMemory code, Link(objects));
  HostProgram program(plan, [&](const Launch& launch) {
    const auto object = object_of.find(launch.module);
    return object == object_of.end()
               ? HandWrittenKernels().at(launch.entry)
               : reinterpret_cast<HostKernel>(objects[object->second].address);
  });
  plan.modules = ListOf(plan.modules, [](const Module& module) { return Module{module.name}; });
  return std::shared_ptr<const CpuExecutable>(
      new CpuExecutable(std::move(plan), std::move(program), std::move(code)));
}

std::unique_ptr<Execution> CpuExecutable::Start(Execution::Options options) const {
  return std::make_unique<CpuExecution>(*this, std::move(options));
}

}  // namespace detfuse
