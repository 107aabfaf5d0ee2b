cmake_minimum_required(VERSION 3.25)
project(detfuse LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR})

find_package(absl REQUIRED)
find_package(CLI11 REQUIRED)
find_package(nlohmann_json REQUIRED)
find_package(Protobuf REQUIRED)
find_package(Threads REQUIRED)
find_file(ONNX_PROTO onnx/onnx.proto REQUIRED)
find_file(DETFUSE_NVRTC NAMES libnvrtc.so.13 libnvrtc.so.12 REQUIRED
  PATHS ENV CUDA_HOME /usr/local/cuda PATH_SUFFIXES lib64 lib
  DOC "The NVRTC that compiles the hand-written kernels")

add_subdirectory(sim)

# Box arithmetic and the reference semantics round at every step.
add_compile_options(-ffp-contract=off -Wall -Wextra -Wno-missing-field-initializers)

add_library(detfuse_base INTERFACE)
target_include_directories(detfuse_base INTERFACE ${PROJECT_SOURCE_DIR})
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
  target_precompile_headers(${name} REUSE_FROM detfuse_runtime)
endfunction()

# The runtime stands alone.
file(GLOB runtime_sources CONFIGURE_DEPENDS runtime/*.cc)
add_library(detfuse_runtime STATIC ${runtime_sources})
target_link_libraries(detfuse_runtime PUBLIC detfuse_base)
target_precompile_headers(detfuse_runtime PRIVATE <algorithm> <filesystem> <functional> <list> <map>
  <absl/container/flat_hash_map.h> <absl/status/statusor.h> <absl/strings/str_format.h>)

# The device code is embedded by a tool that shares these two files with the compiler.
set(embed_sources codegen/cuda/nvrtc.cc ops/inline_includes.cc)
add_library(detfuse_nvrtc STATIC ${embed_sources})
target_link_libraries(detfuse_nvrtc PUBLIC detfuse_runtime)
target_compile_definitions(detfuse_nvrtc PRIVATE DETFUSE_BUILD_NVRTC="${DETFUSE_NVRTC}")
add_executable(embed tools/embed.cc)
target_link_libraries(embed detfuse_nvrtc)
file(GLOB device_files CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR}
  ops/*.cu ops/device/*.cuh codegen/cuda/device/*.cuh ir/formula_kind.h runtime/dtype_enum.h)
set(generated ${CMAKE_BINARY_DIR}/generated)
add_custom_command(OUTPUT ${generated}/embedded.cc
  COMMAND embed ${generated}/embedded.cc ${DETFUSE_NVRTC} ${device_files}
  DEPENDS embed ${device_files} WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})

# Debian's ONNX schema asks for protobuf's lite runtime, which cannot clash with a host's.
cmake_path(GET ONNX_PROTO PARENT_PATH onnx_folder)
file(MAKE_DIRECTORY ${generated})
add_custom_command(OUTPUT ${generated}/onnx.pb.cc ${generated}/onnx.pb.h
  COMMAND protobuf::protoc -I ${onnx_folder} --cpp_out=lite:${generated} ${ONNX_PROTO}
  DEPENDS ${ONNX_PROTO})
add_library(detfuse_onnx STATIC ${generated}/onnx.pb.cc)
target_include_directories(detfuse_onnx SYSTEM PUBLIC ${generated})
target_link_libraries(detfuse_onnx PUBLIC protobuf::libprotobuf-lite)

detfuse_library(detfuse_compiler FOLDERS ir ops passes codegen codegen/cpu codegen/cuda
  frontend api
  EXCEPT ${embed_sources} USES detfuse_nvrtc detfuse_onnx nlohmann_json::nlohmann_json)
target_sources(detfuse_compiler PRIVATE ${generated}/embedded.cc)
# Their loops over weights are most of a compilation from the cache.
set_source_files_properties(codegen/cpu/transforms.cc passes/winograd.cc PROPERTIES COMPILE_OPTIONS -O3)
detfuse_library(detfuse_commands FOLDERS tools EXCEPT tools/embed.cc tools/main.cc
  USES detfuse_compiler)

add_executable(detfuse tools/main.cc)
target_link_libraries(detfuse detfuse_commands CLI11::CLI11)
add_dependencies(detfuse detfuse_sim)

option(DETFUSE_LLVM "Build the CPU back end's compiler, if LLVM is found" ON)
find_program(LLVM_CONFIG llvm-config-19 DOC "The llvm-config of LLVM 19")
if(DETFUSE_LLVM AND LLVM_CONFIG)
  add_subdirectory(codegen/cpu/llvm)
  add_dependencies(detfuse_compiler detfuse_llvm)
elseif(DETFUSE_LLVM)
  message(WARNING "LLVM 19 was not found, so --device cpu will not work")
endif()

add_executable(fma_peak EXCLUDE_FROM_ALL bench/fma_peak.cc)
target_compile_options(fma_peak PRIVATE -march=native -ffp-contract=fast)
target_link_libraries(fma_peak Threads::Threads)

option(DETFUSE_TESTS "Build the C++ tests" ON)
if(DETFUSE_TESTS)
  find_package(GTest REQUIRED)
  file(GLOB test_sources CONFIGURE_DEPENDS tests/unit/*.cc)
  add_executable(detfuse_tests ${test_sources})
  target_compile_options(detfuse_tests PRIVATE -O0)
  target_link_libraries(detfuse_tests detfuse_commands GTest::gmock GTest::gtest_main)
  target_precompile_headers(detfuse_tests PRIVATE <gmock/gmock.h> <absl/container/flat_hash_map.h>)
  add_dependencies(detfuse_tests detfuse_sim)
endif()
