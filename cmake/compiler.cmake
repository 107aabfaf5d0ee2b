# The compiler, and all that is built on it. Paths are from the root.
find_package(absl REQUIRED)
find_file(DETFUSE_NVRTC NAMES libnvrtc.so.13 libnvrtc.so.12 REQUIRED
  PATHS ENV CUDA_HOME /usr/local/cuda PATH_SUFFIXES lib64 lib nvidia/cu13/lib
  DOC "The NVRTC that compiles the hand-written kernels")

add_library(detfuse_base INTERFACE)
target_include_directories(detfuse_base INTERFACE ${PROJECT_SOURCE_DIR})
target_compile_definitions(detfuse_base INTERFACE DETFUSE_VERSION="${PROJECT_VERSION}")
target_link_libraries(detfuse_base INTERFACE absl::cleanup absl::flat_hash_map absl::node_hash_map
  absl::statusor absl::str_format absl::strings Threads::Threads ${CMAKE_DL_LIBS})

# A library of every .cc file in some folders.
function(detfuse_library name)
  cmake_parse_arguments(ARG "" "" "FOLDERS;USES;EXCEPT" ${ARGN})
  list(TRANSFORM ARG_FOLDERS APPEND /*.cc)
  file(GLOB sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} ${ARG_FOLDERS})
  list(REMOVE_ITEM sources ${ARG_EXCEPT} "")
  add_library(${name} STATIC ${sources})
  target_link_libraries(${name} PUBLIC ${ARG_USES})
endfunction()

add_library(detfuse_runtime STATIC ${runtime_sources})
# clang-tidy checks a file once for each exported command, and detfuse_standalone has these files.
set_target_properties(detfuse_runtime PROPERTIES OUTPUT_NAME detfuse_core EXPORT_COMPILE_COMMANDS OFF)
target_link_libraries(detfuse_runtime PUBLIC detfuse_base)
target_precompile_headers(detfuse_runtime PRIVATE ${runtime_headers})

# The device code is embedded by a tool that shares these two files with the compiler.
set(embed_sources codegen/cuda/nvrtc.cc ops/inline_includes.cc)
add_library(detfuse_nvrtc STATIC ${embed_sources})
target_link_libraries(detfuse_nvrtc PUBLIC detfuse_runtime)
if(NOT SKBUILD)  # pip's is gone after the build.
  target_compile_definitions(detfuse_nvrtc PRIVATE DETFUSE_BUILD_NVRTC="${DETFUSE_NVRTC}")
endif()
add_executable(embed tools/embed.cc)
target_link_libraries(embed detfuse_nvrtc)
file(GLOB device_files CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR}
  ops/*.cu ops/device/*.cuh codegen/cuda/device/*.cuh ir/formula_kind.h runtime/dtype_enum.h
  runtime/device/*.cuh)
set(generated ${PROJECT_BINARY_DIR}/generated)
add_custom_command(OUTPUT ${generated}/embedded.cc
  COMMAND embed ${generated}/embedded.cc ${DETFUSE_NVRTC} ${device_files}
  DEPENDS embed ${device_files} WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})

detfuse_library(detfuse_compiler FOLDERS ir ops passes passes/analysis codegen codegen/cpu codegen/cuda
  frontend frontend/onnx compiler
  EXCEPT ${embed_sources} USES detfuse_nvrtc)
target_sources(detfuse_compiler PRIVATE ${generated}/embedded.cc)
target_precompile_headers(detfuse_compiler PRIVATE ${runtime_headers} <list> <numeric> <ranges>
  <absl/strings/str_format.h> ir/builder.h ops/ops.h)
# Its loops over weights are much of a compilation from the cache.
set_source_files_properties(codegen/cpu/winograd.cc PROPERTIES COMPILE_OPTIONS -O3)
detfuse_library(detfuse_commands FOLDERS tools tools/debug EXCEPT tools/embed.cc tools/main.cc
  USES detfuse_compiler)
target_precompile_headers(detfuse_commands REUSE_FROM detfuse_compiler)

file(GLOB c_sources CONFIGURE_DEPENDS api/c/*.cc)
add_library(detfuse_shared SHARED ${c_sources})
target_link_libraries(detfuse_shared PRIVATE detfuse_compiler)
detfuse_public(detfuse_shared detfuse detfuse)

add_library(detfuse_main OBJECT tools/main.cc)
target_link_libraries(detfuse_main PUBLIC detfuse_commands)
add_executable(detfuse)
add_executable(detfuse::command ALIAS detfuse)
set_target_properties(detfuse PROPERTIES EXPORT_NAME command)
target_link_libraries(detfuse PRIVATE detfuse_main)

if(DETFUSE_LLVM)
  add_subdirectory(codegen/cpu/llvm)
  add_dependencies(detfuse_compiler detfuse_llvm)
endif()

add_executable(fma_peak EXCLUDE_FROM_ALL bench/fma_peak.cc)
target_compile_options(fma_peak PRIVATE -march=native -ffp-contract=fast)
target_link_libraries(fma_peak Threads::Threads)

add_executable(last_wave EXCLUDE_FROM_ALL bench/last_wave.cc)
target_link_libraries(last_wave detfuse_compiler)

add_library(null_driver MODULE EXCLUDE_FROM_ALL bench/null_driver.cc)
target_link_libraries(null_driver PRIVATE detfuse_base)
add_executable(host_overhead EXCLUDE_FROM_ALL bench/host_overhead.cc)
target_link_libraries(host_overhead detfuse::runtime)
add_dependencies(host_overhead null_driver)

add_custom_target(detfuse_libraries DEPENDS detfuse_shared detfuse_sim detfuse_standalone)
if(DETFUSE_ORT AND DETFUSE_ORT_HEADERS)
  add_subdirectory(ort)
  add_dependencies(detfuse_libraries detfuse_ort)
endif()

if(DETFUSE_PYTHON)
  add_subdirectory(python binding)  # `python` there is the package itself.
endif()

include(cmake/detfuse-embed.cmake)
