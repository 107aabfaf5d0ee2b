# Three hosts, built against an installed detfuse or, with -DDETFUSE_GIT=URL, against its source.
cmake_minimum_required(VERSION 3.25)
project(hosts LANGUAGES C CXX)

if(DETFUSE_GIT)
  include(FetchContent)
  FetchContent_Declare(detfuse GIT_REPOSITORY ${DETFUSE_GIT} GIT_TAG main)
  FetchContent_MakeAvailable(detfuse)
else()
  find_package(detfuse 0.1 REQUIRED)
endif()

add_executable(jit jit.c)
target_link_libraries(jit detfuse::detfuse)

add_executable(ahead ahead.c)
target_link_libraries(ahead detfuse::runtime)
# At run time, a GPU takes its plan. A machine without one takes the best plan for its CPU.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  set(cpus aarch64)
else()
  set(cpus portable avx2)
endif()
detfuse_embed(ahead NAME blur MODEL blur.dfir ARCHS ${cpus} sm_75 sm_80 sm_90a
  OPTIONS --precision fp16)

find_path(CUDA_HEADERS cuda.h PATHS ENV CUDA_HOME /usr/local/cuda PATH_SUFFIXES include)
find_library(CUDA_DRIVER cuda PATHS ENV CUDA_HOME /usr/local/cuda PATH_SUFFIXES lib64/stubs)
if(CUDA_HEADERS AND CUDA_DRIVER)
  add_executable(capture capture.cc)
  target_compile_features(capture PRIVATE cxx_std_17)
  target_include_directories(capture SYSTEM PRIVATE ${CUDA_HEADERS})
  # By name, so that the folder of a toolkit's stub stays out of the program's search path.
  cmake_path(GET CUDA_DRIVER PARENT_PATH folder)
  target_link_options(capture PRIVATE -L${folder})
  target_link_libraries(capture detfuse::detfuse cuda)
  install(TARGETS capture)
else()
  message(STATUS "The capture example needs cuda.h and libcuda")
endif()
install(TARGETS jit ahead)
