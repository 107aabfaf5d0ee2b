# Needs an installed detfuse, ONNX Runtime 1.24 or later, and stb's image headers (libstb-dev).
cmake_minimum_required(VERSION 3.25)
project(provider LANGUAGES CXX)

find_package(detfuse 0.1 REQUIRED)
find_path(ORT_HEADERS onnxruntime_cxx_api.h REQUIRED PATH_SUFFIXES onnxruntime onnxruntime/core/session)
find_library(ORT_LIBRARY onnxruntime REQUIRED)
find_library(STB_LIBRARY stb REQUIRED)

add_executable(detect detect.cc)
target_compile_features(detect PRIVATE cxx_std_17)
target_compile_definitions(detect PRIVATE PROVIDER="$<TARGET_FILE:detfuse::ort>")
target_include_directories(detect SYSTEM PRIVATE ${ORT_HEADERS})
target_link_libraries(detect ${ORT_LIBRARY} ${STB_LIBRARY})
# conda-forge's library needs the newer C++ runtime that lies beside it, and finds it at run time.
target_link_options(detect PRIVATE LINKER:--allow-shlib-undefined)
