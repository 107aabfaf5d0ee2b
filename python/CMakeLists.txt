# The Python package. Installing the component `python` gives what a wheel holds.
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir OUTPUT_VARIABLE nanobind_ROOT
  OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind CONFIG REQUIRED)

# A wheel stands alone. The GPU kit takes the other build, which loads in any Python that has the
# package nanobind-backend.
if(NOT SKBUILD)
  set(any_python BACKEND_MODULE nanobind_backend)
endif()
nanobind_add_module(detfuse_python NB_SUPPRESS_WARNINGS ${any_python}
  extent.cc interruptible.cc native.cc)
set_target_properties(detfuse_python PROPERTIES OUTPUT_NAME _native INSTALL_RPATH $ORIGIN/lib)
# Of the compiler's own code it takes only `Dim` and its parser.
target_link_libraries(detfuse_python PRIVATE detfuse::detfuse detfuse_compiler)
add_dependencies(detfuse_python detfuse)

set(python COMPONENT python EXCLUDE_FROM_ALL)
set(companions detfuse_sim)
if(TARGET detfuse_llvm)
  list(APPEND companions detfuse_llvm)
elseif(SKBUILD AND DETFUSE_LLVM)
  message(FATAL_ERROR "LLVM 19 was not found. Install llvm-19-dev or, for GPUs alone, give pip "
    "--config-settings cmake.define.DETFUSE_LLVM=OFF")
endif()
if(TARGET detfuse_ort)
  list(APPEND companions detfuse_ort)
  add_dependencies(detfuse_python detfuse_ort)
endif()
install(DIRECTORY detfuse DESTINATION . ${python} PATTERN __pycache__ EXCLUDE)
install(TARGETS detfuse_python DESTINATION detfuse ${python})
install(TARGETS detfuse RUNTIME_DEPENDENCY_SET needed DESTINATION detfuse/bin ${python})
install(TARGETS detfuse_shared ${companions} RUNTIME_DEPENDENCY_SET needed
  LIBRARY DESTINATION detfuse/lib NAMELINK_SKIP ${python})
install(RUNTIME_DEPENDENCY_SET needed PRE_INCLUDE_REGEXES absl zstd PRE_EXCLUDE_REGEXES .
  LIBRARY DESTINATION detfuse/lib ${python})
