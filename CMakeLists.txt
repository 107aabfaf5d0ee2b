cmake_minimum_required(VERSION 3.25)
project(detfuse VERSION 0.1.0 LANGUAGES NONE
  DESCRIPTION "Compiles object detectors")

option(DETFUSE_COMPILER "Build the compiler and the command, and not only the runtime library" ON)
option(DETFUSE_LLVM "Build the CPU back end's compiler, if LLVM is found" ON)
option(DETFUSE_ORT "Build the ONNX Runtime provider, if ONNX Runtime's headers are found" ON)
option(DETFUSE_PYTHON "Build the Python package, with the nanobind of Python_EXECUTABLE" OFF)
option(DETFUSE_TESTS "Build the C++ tests" ${PROJECT_IS_TOP_LEVEL})
option(DETFUSE_LIBFUZZER "Build fuzz_parsers, with Clang" OFF)
set(DETFUSE_OLD_LIBSTDCXX "" CACHE FILEPATH
  "For packages that run anywhere: the oldest libstdc++.so.6 that they may meet")

include(cmake/dependencies.cmake)
find_package(Threads REQUIRED)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
# A wheel that pip builds brings its own Abseil. The older kind of run path also serves those libraries' own needs.
set(CMAKE_INSTALL_RPATH $ORIGIN/../lib)
add_link_options(LINKER:--disable-new-dtags)

if(DETFUSE_OLD_LIBSTDCXX)
  include(cmake/portable.cmake)
endif()

if(DETFUSE_COMPILER)
  add_subdirectory(sim)  # It has flags of its own.
endif()

# Box arithmetic and the reference semantics round at every step.
add_compile_options(-ffp-contract=off -Wall -Wextra -Wno-missing-field-initializers)
# GCC 12 takes a long string for one that overruns its inline buffer.
add_compile_options("$<$<CXX_COMPILER_ID:GNU>:-Wno-array-bounds;-Wno-stringop-overread>")

if(DETFUSE_LIBFUZZER)
  add_compile_options(-fsanitize=fuzzer-no-link)
endif()

# The public libraries.
function(detfuse_public target name alias)
  add_library(detfuse::${alias} ALIAS ${target})
  set_target_properties(${target} PROPERTIES OUTPUT_NAME ${name} EXPORT_NAME ${alias} SOVERSION 1)
  target_include_directories(${target} INTERFACE
    $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/api/include> $<INSTALL_INTERFACE:include>)
  target_link_options(${target} PRIVATE
    LINKER:--version-script=${PROJECT_SOURCE_DIR}/api/c/exports.map,--gc-sections,--as-needed,-z,nodelete)
endfunction()

# The runtime library links neither the compiler nor Abseil.
file(GLOB runtime_sources CONFIGURE_DEPENDS base/*.cc runtime/*.cc runtime/cpu/*.cc runtime/cuda/*.cc)
# Precompiled, since nearly every file includes them.
set(runtime_headers <algorithm> <cmath> <filesystem> <functional> <map> <mutex> <set> <unordered_map>
  runtime/plan.h)
set(c_runtime api/c/boundary.cc api/c/execution.cc api/c/plan.cc)
add_library(detfuse_standalone SHARED ${c_runtime} ${runtime_sources})
target_include_directories(detfuse_standalone PRIVATE ${PROJECT_SOURCE_DIR})
target_compile_definitions(detfuse_standalone PRIVATE DETFUSE_STANDALONE DETFUSE_VERSION="${PROJECT_VERSION}")
target_link_libraries(detfuse_standalone PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
target_precompile_headers(detfuse_standalone PRIVATE ${runtime_headers})
detfuse_public(detfuse_standalone detfuse_runtime runtime)

if(DETFUSE_COMPILER)
  include(cmake/compiler.cmake)
endif()
include(cmake/package.cmake)
if(DETFUSE_TESTS)
  include(tests/tests.cmake)
endif()
