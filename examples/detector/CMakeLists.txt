# Needs an installed detfuse, and stb's image header (libstb-dev). The program then needs only
# libdetfuse_runtime.so.
cmake_minimum_required(VERSION 3.25)
project(detector LANGUAGES CXX)

find_package(detfuse 0.1 REQUIRED)
find_path(STB_HEADERS stb/stb_image.h REQUIRED)

add_executable(detect detect.cc)
target_compile_features(detect PRIVATE cxx_std_17)
target_compile_definitions(detect PRIVATE STB_IMAGE_IMPLEMENTATION)
target_include_directories(detect SYSTEM PRIVATE ${STB_HEADERS})
target_link_libraries(detect detfuse::runtime)
# On another machine, it finds the runtime library in its own folder.
set_target_properties(detect PROPERTIES BUILD_RPATH $ORIGIN)
