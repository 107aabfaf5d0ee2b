# LLVM is linked statically and hidden, so that it cannot clash with a host's.
execute_process(COMMAND ${LLVM_CONFIG} --link-static --libfiles asmparser orcjit passes
    x86codegen aarch64codegen
  OUTPUT_VARIABLE llvm_archives COMMAND_ERROR_IS_FATAL ANY)
separate_arguments(llvm_archives UNIX_COMMAND ${llvm_archives})
list(FILTER llvm_archives EXCLUDE REGEX Polly)

find_library(DETFUSE_ZLIB z REQUIRED)
find_library(DETFUSE_ZSTD zstd REQUIRED)

add_library(detfuse_llvm MODULE library.cc)
target_include_directories(detfuse_llvm PRIVATE ${PROJECT_SOURCE_DIR})
target_include_directories(detfuse_llvm SYSTEM PRIVATE ${llvm_headers})
target_link_libraries(detfuse_llvm PRIVATE ${llvm_archives} ${DETFUSE_ZLIB} ${DETFUSE_ZSTD}
  Threads::Threads ${CMAKE_DL_LIBS})
target_link_options(detfuse_llvm PRIVATE
  LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map,--gc-sections,--no-undefined,-s)
# LLVM's own archives have no sanitizer, and its containers must agree with them.
target_compile_options(detfuse_llvm PRIVATE -fno-sanitize=all)
target_link_options(detfuse_llvm PRIVATE -fno-sanitize=all)

# With this the kernel cache can be read before the library is opened.
execute_process(COMMAND ${LLVM_CONFIG} --version OUTPUT_VARIABLE llvm_version
  OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
set_source_files_properties(../backend.cc TARGET_DIRECTORY detfuse_compiler
  PROPERTIES COMPILE_DEFINITIONS DETFUSE_LLVM_VERSION="${llvm_version}")
