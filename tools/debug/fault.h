// Whether a case goes wrong, and how.
#pragma once

#include "tools/debug/case.h"
#include "tools/debug/child.h"

namespace detfuse {

struct Fault {
  enum Kind { kNone, kRounding, kWrongAnswer, kError, kCrash, kTestHolds } kind = kNone;
  std::string text = {};

  explicit operator bool() const { return kind != kNone; }
  /// Whether they are alike but for names and numbers.
  bool Resembles(const Fault& other) const;
};

/// `text` without its quoted names and its numbers.
std::string Gist(std::string_view text);

/// The interpreter's results.
StatusOr<Results> Expect(const Case& subject);

/// Compiles and runs it in this process.
Fault Examine(const Case& subject, const Results& expected);

struct Outcome {
  Fault fault;
  std::vector<std::string> rewrites;  // Those that it reached, in order.
};

/// The same in a child, so that a crash or a hang is a fault like any other. A machine that lacks
/// the device is an error.
StatusOr<Outcome> Try(const Case& subject, const Results& expected);

/// The fault that an ending shows, if it is a death.
Fault CrashOf(const Ending& ending);

}  // namespace detfuse
