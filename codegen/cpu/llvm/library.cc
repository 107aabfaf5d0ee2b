#include <llvm/AsmParser/Parser.h>
#include <llvm/Config/llvm-config.h>
#include <llvm/ExecutionEngine/Orc/JITTargetMachineBuilder.h>
#include <llvm/IR/LegacyPassManager.h>
#include <llvm/IR/Module.h>
#include <llvm/IR/OptBisect.h>
#include <llvm/IR/Verifier.h>
#include <llvm/Passes/PassBuilder.h>
#include <llvm/Support/SourceMgr.h>
#include <llvm/Support/TargetSelect.h>
#include <llvm/Target/TargetMachine.h>
#include <llvm/Transforms/Utils/Cloning.h>

#include "codegen/cpu/llvm/interface.h"

namespace detfuse::cpu {
namespace {

// The emitters have already vectorised and unrolled.
constexpr char kPipeline[] =
    "function(sroa,early-cse<memssa>,instcombine<no-verify-fixpoint>,simplifycfg,loop-mssa(licm),"
    "early-cse,instcombine<no-verify-fixpoint>)";

llvm::orc::JITTargetMachineBuilder Target(const std::string& triple, const std::string& processor) {
  llvm::orc::JITTargetMachineBuilder target{llvm::Triple(triple)};
  target.setCPU(processor)
      .setRelocationModel(llvm::Reloc::PIC_)
      .setCodeModel(llvm::CodeModel::Small);
  return target;
}

// LLVM cannot be stopped, but it asks this before each pass that it can do without.
class Gate : public llvm::OptPassGate {
 public:
  explicit Gate(const std::function<bool()>& cancelled) : cancelled_(cancelled) {}
  bool shouldRunPass(llvm::StringRef, llvm::StringRef) override { return !cancelled_(); }
  bool isEnabled() const override { return cancelled_(); }

 private:
  const std::function<bool()>& cancelled_;
};

llvm::Error Optimize(llvm::Module& module, llvm::TargetMachine& machine, const Gate& gate) {
  llvm::PassInstrumentationCallbacks callbacks;
  callbacks.registerShouldRunOptionalPassCallback(
      [&](llvm::StringRef, const llvm::Any&) { return !gate.isEnabled(); });
  llvm::LoopAnalysisManager loops;
  llvm::FunctionAnalysisManager functions;
  llvm::CGSCCAnalysisManager calls;
  llvm::ModuleAnalysisManager modules;
  llvm::PassBuilder builder(&machine, {}, {}, &callbacks);
  builder.registerModuleAnalyses(modules);
  builder.registerCGSCCAnalyses(calls);
  builder.registerFunctionAnalyses(functions);
  builder.registerLoopAnalyses(loops);
  builder.crossRegisterProxies(loops, functions, calls, modules);
  llvm::ModulePassManager passes;
  if (llvm::Error error = builder.parsePassPipeline(passes, kPipeline)) return error;
  passes.run(module, modules);
  return llvm::Error::success();
}

std::string Emit(llvm::Module& module, llvm::TargetMachine& machine, llvm::CodeGenFileType type) {
  llvm::SmallString<0> bytes;
  llvm::raw_svector_ostream stream(bytes);
  llvm::legacy::PassManager passes;
  machine.addPassesToEmitFile(passes, stream, nullptr, type);
  passes.run(module);
  return std::string(bytes);
}

std::string Compile(std::string_view source, const std::string& triple,
                    const std::string& processor, std::string& object, std::string* assembly,
                    const std::function<bool()>& cancelled) {
  auto machine = Target(triple, processor).createTargetMachine();
  if (!machine) return toString(machine.takeError());
  Gate gate(cancelled);
  llvm::LLVMContext context;
  context.setOptPassGate(gate);
  llvm::SMDiagnostic diagnostic;
  std::string fault;
  llvm::raw_string_ostream faults(fault);
  const auto module = llvm::parseAssemblyString(source, diagnostic, context);
  if (!module) diagnostic.print(nullptr, faults, false);
  if (!module || llvm::verifyModule(*module, &faults)) return fault;
  module->setTargetTriple((*machine)->getTargetTriple().str());
  module->setDataLayout((*machine)->createDataLayout());
  if (llvm::Error error = Optimize(*module, **machine, gate)) return toString(std::move(error));
  if (assembly && !cancelled())
    *assembly = Emit(*llvm::CloneModule(*module), **machine, llvm::CodeGenFileType::AssemblyFile);
  if (!cancelled()) object = Emit(*module, **machine, llvm::CodeGenFileType::ObjectFile);
  return "";
}

}  // namespace
}  // namespace detfuse::cpu

const detfuse::cpu::Llvm* detfuse_llvm_4() {
  static const detfuse::cpu::Llvm llvm = [] {
    for (const auto initialise :
         {LLVMInitializeX86TargetInfo, LLVMInitializeX86Target, LLVMInitializeX86TargetMC,
          LLVMInitializeX86AsmPrinter, LLVMInitializeAArch64TargetInfo, LLVMInitializeAArch64Target,
          LLVMInitializeAArch64TargetMC, LLVMInitializeAArch64AsmPrinter})
      initialise();
    return detfuse::cpu::Llvm{LLVM_VERSION_STRING, detfuse::cpu::Compile};
  }();
  return &llvm;
}
