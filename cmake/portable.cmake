# For packages that need nothing but glibc and an old C++ runtime. `./dev package` gives this build
# a compiler whose sysroot has glibc 2.28.
set(CMAKE_FIND_LIBRARY_SUFFIXES .a)
add_link_options(LINKER:--exclude-libs,ALL)

# Each binary has a C++ runtime of its own, and exports none of it.
add_link_options(-static-libstdc++)
cmake_path(GET CMAKE_CXX_COMPILER PARENT_PATH tools)
file(READ ${tools}/../share/licenses/libstdc++/RUNTIME.LIBRARY.EXCEPTION text)
string(APPEND notices "\n======== GCC's C++ runtime ========\n\n${text}")
