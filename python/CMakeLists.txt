# The Python package. Installing the component `python` gives what a wheel holds.
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir OUTPUT_VARIABLE nanobind_ROOT
  OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind CONFIG REQUIRED)

# With nanobind's runtime in a package of its own, the module has the stable ABI of Python 3.10.
nanobind_add_module(detfuse_python NB_SUPPRESS_WARNINGS BACKEND_MODULE nanobind_backend
  extent.cc interruptible.cc native.cc)
set_target_properties(detfuse_python PROPERTIES OUTPUT_NAME _native INSTALL_RPATH $ORIGIN/lib)
# Of the compiler's own code it takes only `Dim` and its parser.
target_link_libraries(detfuse_python PRIVATE detfuse::detfuse detfuse_compiler)
add_dependencies(detfuse_python detfuse detfuse_libraries)
# It shares exceptions with nanobind's runtime, and so needs the same shared C++ runtime. The static
# one, which comes last, then adds only what the oldest shared one lacks.
target_link_libraries(detfuse_python PRIVATE ${DETFUSE_OLD_LIBSTDCXX})

file(GLOB licence ${nanobind_ROOT}/../../nanobind-*.dist-info/licenses/LICENSE)
file(READ ${licence} text)
set(notices "${notices}\n======== nanobind ========\n\n${text}" PARENT_SCOPE)

set(python COMPONENT python EXCLUDE_FROM_ALL)
set(companions detfuse_sim)
if(TARGET detfuse_llvm)
  list(APPEND companions detfuse_llvm)
endif()
if(TARGET detfuse_ort)
  list(APPEND companions detfuse_ort)
endif()
install(DIRECTORY detfuse DESTINATION . ${python} PATTERN __pycache__ EXCLUDE)
install(FILES ${PROJECT_BINARY_DIR}/THIRD_PARTY_NOTICES.txt DESTINATION detfuse ${python})
install(TARGETS detfuse_python DESTINATION detfuse ${python})
install(TARGETS detfuse RUNTIME_DEPENDENCY_SET needed DESTINATION detfuse/bin ${python})
install(TARGETS detfuse_shared ${companions} RUNTIME_DEPENDENCY_SET needed
  LIBRARY DESTINATION detfuse/lib NAMELINK_SKIP ${python})
install(RUNTIME_DEPENDENCY_SET needed PRE_INCLUDE_REGEXES absl zstd PRE_EXCLUDE_REGEXES .
  LIBRARY DESTINATION detfuse/lib ${python})
