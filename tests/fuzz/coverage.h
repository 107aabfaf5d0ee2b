// What random models have reached in the compiler.
#pragma once

#include "runtime/bind.h"
#include "tests/fuzz/generator.h"

namespace detfuse {

/// "op conv", "rule cse", "kernel conv_mma", "fallback conv_mma", "refusal fuse: ..." and so on.
using Reached = std::set<std::string>;

void NoteModel(const RandomModel& model, Reached& reached);
void NoteRewrite(const std::string& rewrite, Reached& reached);
void NotePlan(const Plan& plan, const std::vector<Choice>& choices, Reached& reached);

/// Of every op, rule, family, fallback and refusal of these devices, those that are not there.
std::vector<std::string> NotReached(const Reached& reached, bool cpu, bool gpu);

}  // namespace detfuse
