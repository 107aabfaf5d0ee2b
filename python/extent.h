// The compiler's `Dim` as `detfuse._native.Extent`. One that holds no symbol is a plain `int`.
#pragma once

#include <nanobind/nanobind.h>

#include "runtime/dim.h"

namespace detfuse::python {

/// Throws `Error` for what is neither an `int` nor an `Extent`.
Dim ToDim(nanobind::handle object);
nanobind::object FromDim(const Dim& dim);

void DefineExtent(nanobind::module_& module);

}  // namespace detfuse::python
