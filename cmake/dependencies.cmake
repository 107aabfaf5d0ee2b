# Finds what the build needs of the system, and names all that is missing at once. It also gathers
# the licences of the code that goes into detfuse's binaries, for the packages.
set(missing)
set(notices "detfuse's binaries hold code from these projects, under the terms given here.\n")

# Debian keeps a package's licence in share/doc/PACKAGE/copyright, and so does conda.py.
function(detfuse_notice title found)
  cmake_path(GET found PARENT_PATH folder)
  while(NOT text AND NOT folder STREQUAL "/")
    foreach(package ${ARGN})
      if(NOT text AND EXISTS ${folder}/share/doc/${package}/copyright)
        file(READ ${folder}/share/doc/${package}/copyright text)
      endif()
    endforeach()
    cmake_path(GET folder PARENT_PATH folder)
  endwhile()
  if(NOT text)
    message(WARNING "The licence of ${title} was not found, so the packages will lack it")
    set(text "Its licence was not found on the machine that built this.\n")
  endif()
  string(APPEND notices "\n======== ${title} ========\n\n${text}")
  set(notices "${notices}" PARENT_SCOPE)
endfunction()

# The packages are Debian's, and then conda-forge's.
macro(detfuse_need title header package)
  string(MAKE_C_IDENTIFIER DETFUSE_${header} variable)
  find_path(${variable} ${header})
  mark_as_advanced(${variable})
  if(${variable})
    include_directories(SYSTEM ${${variable}})
    detfuse_notice("${title}" ${${variable}} ${package} ${ARGN})
  else()
    list(APPEND missing ${package})
  endif()
endmacro()

include(CheckLanguage)
check_language(CXX)
if(CMAKE_CXX_COMPILER)
  enable_language(CXX)
else()
  unset(CMAKE_CXX_COMPILER CACHE)
  list(APPEND missing g++)
endif()

detfuse_need(Abseil absl/status/status.h libabsl-dev libabseil-static)
detfuse_need(DLPack dlpack/dlpack.h libdlpack-dev dlpack)
detfuse_need(xxHash xxhash.h libxxhash-dev xxhash)
if(DETFUSE_COMPILER)
  detfuse_need(CLI11 CLI/CLI.hpp libcli11-dev cli11)
  detfuse_need("JSON for Modern C++" nlohmann/json.hpp nlohmann-json3-dev nlohmann_json)
  detfuse_need(protozero protozero/pbf_reader.hpp libprotozero-dev)

  find_program(LLVM_CONFIG llvm-config-19 DOC "The llvm-config of LLVM 19")
  if(LLVM_CONFIG)
    execute_process(COMMAND ${LLVM_CONFIG} --includedir OUTPUT_VARIABLE llvm_headers
      OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  endif()
  if(DETFUSE_LLVM AND EXISTS "${llvm_headers}/llvm/IR/Module.h")
    detfuse_notice(LLVM ${llvm_headers} llvm-19-dev llvmdev)
  elseif(DETFUSE_LLVM AND SKBUILD)
    list(APPEND missing llvm-19-dev)
  elseif(DETFUSE_LLVM)
    message(WARNING "LLVM 19 was not found, so this build cannot compile for the CPU")
    set(DETFUSE_LLVM OFF)
  endif()
  if(DETFUSE_LLVM)
    detfuse_need(zlib zlib.h zlib1g-dev zlib)
    detfuse_need(Zstandard zstd.h libzstd-dev zstd)
  endif()

  if(DETFUSE_PYTHON)
    find_package(Python 3.10 REQUIRED COMPONENTS Interpreter OPTIONAL_COMPONENTS Development.Module)
    if(NOT Python_Development.Module_FOUND)
      list(APPEND missing python3-dev)
    endif()
  endif()
endif()

if(missing)
  list(JOIN missing " " missing)
  message(FATAL_ERROR "detfuse cannot be built without some system packages. On Debian 12, run:\n"
    "  apt-get install ${missing}\n")
endif()

if(DETFUSE_COMPILER AND DETFUSE_ORT)
  set(ort_prefix ${PROJECT_BINARY_DIR}/onnxruntime)
  macro(find_ort_headers)
    find_path(DETFUSE_ORT_HEADERS onnxruntime_ep_c_api.h
      HINTS ${PROJECT_SOURCE_DIR}/.venv-ort ${ort_prefix} ENV CONDA_PREFIX
      PATH_SUFFIXES onnxruntime onnxruntime/core/session include/onnxruntime/core/session
      DOC "The headers of ONNX Runtime 1.24 or later, for libdetfuse_ort.so")
  endmacro()
  find_ort_headers()
  if(SKBUILD AND NOT DETFUSE_ORT_HEADERS)  # ONNX Runtime's own wheels have no headers.
    execute_process(COMMAND ${Python_EXECUTABLE} ${CMAKE_CURRENT_LIST_DIR}/conda.py --no-deps
      ${ort_prefix} "onnxruntime-cpp ==1.24.2 *cpu")
    find_ort_headers()
    if(NOT DETFUSE_ORT_HEADERS)
      message(FATAL_ERROR "ONNX Runtime's headers could not be fetched from conda-forge. Give pip "
        "-Ccmake.define.DETFUSE_ORT_HEADERS=FOLDER or, to go without the provider, "
        "-Ccmake.define.DETFUSE_ORT=OFF")
    endif()
  endif()
  if(DETFUSE_ORT_HEADERS)
    detfuse_notice("ONNX Runtime's headers" ${DETFUSE_ORT_HEADERS} onnxruntime-cpp libonnxruntime-dev)
  endif()
endif()
