# The C++ tests and fuzzers. Paths are from the root.
add_executable(artifact_host tests/package/artifact_host.cc)
target_link_libraries(artifact_host detfuse::runtime)
if(NOT DETFUSE_COMPILER)
  return()
endif()

find_package(GTest REQUIRED)
file(GLOB test_sources CONFIGURE_DEPENDS tests/unit/*.cc)
add_executable(detfuse_tests ${test_sources})
target_compile_options(detfuse_tests PRIVATE -O0)
target_link_libraries(detfuse_tests detfuse_generator GTest::gmock GTest::gtest_main)
target_precompile_headers(detfuse_tests PRIVATE <gmock/gmock.h> tests/unit/harness.h)
add_dependencies(detfuse_tests detfuse_sim)

# These see only the public headers, and call the simulator as a host calls the driver.
add_executable(detfuse_api_tests tests/api/guest_test.cc tests/api/interface_test.cc
  tests/api/tensor_test.cc)
target_include_directories(detfuse_api_tests PRIVATE ${PROJECT_SOURCE_DIR})
target_compile_options(detfuse_api_tests PRIVATE -O0)
target_link_libraries(detfuse_api_tests detfuse::detfuse detfuse_sim GTest::gmock GTest::gtest_main)

add_executable(detfuse_threads EXCLUDE_FROM_ALL tests/api/threads.cc ${c_runtime} ${runtime_sources})
target_include_directories(detfuse_threads PRIVATE ${PROJECT_SOURCE_DIR} api/include)
target_compile_definitions(detfuse_threads PRIVATE DETFUSE_STANDALONE DETFUSE_VERSION="${PROJECT_VERSION}")
target_compile_options(detfuse_threads PRIVATE -O0 -fsanitize=thread)
target_precompile_headers(detfuse_threads PRIVATE ${runtime_headers})
# It sees only the public headers, whose Plan is another class.
set_source_files_properties(tests/api/threads.cc PROPERTIES SKIP_PRECOMPILE_HEADERS ON)
target_link_options(detfuse_threads PRIVATE -fsanitize=thread)
target_link_libraries(detfuse_threads detfuse_sim ${CMAKE_DL_LIBS})
set_target_properties(detfuse_threads PROPERTIES EXPORT_COMPILE_COMMANDS OFF)  # As detfuse_runtime.

if(TARGET detfuse_ort)
  add_library(stream_provider MODULE tests/provider/stream_provider.cc ort/gpu_memory.cc)
  target_include_directories(stream_provider SYSTEM PRIVATE ${DETFUSE_ORT_HEADERS})
  target_compile_options(stream_provider PRIVATE -O0)
  target_link_libraries(stream_provider PRIVATE detfuse_runtime detfuse_sim)
endif()

detfuse_library(detfuse_generator FOLDERS tests/fuzz EXCEPT tests/fuzz/main.cc tests/fuzz/parsers.cc
  USES detfuse_commands)
target_precompile_headers(detfuse_generator REUSE_FROM detfuse_compiler)
add_executable(detfuse_fuzz tests/fuzz/main.cc)
target_compile_options(detfuse_fuzz PRIVATE -O0)
target_link_libraries(detfuse_fuzz detfuse_generator)
add_dependencies(detfuse_fuzz detfuse_sim)

add_library(parser_entry OBJECT tests/fuzz/parsers.cc)
target_link_libraries(parser_entry PUBLIC detfuse_compiler)
if(DETFUSE_LIBFUZZER)
  add_executable(fuzz_parsers)
  target_link_libraries(fuzz_parsers parser_entry -fsanitize=fuzzer)
endif()

# The command with faults, of which `DETFUSE_PLANT` picks one. Each is a copy of a source file
# with one expression changed, which the linker takes before the library's.
add_executable(detfuse_planted $<TARGET_OBJECTS:detfuse_main>)
target_link_libraries(detfuse_planted detfuse_commands)
function(plant file right)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${file})
  set(choice "${right}")
  while(ARGN)
    list(POP_FRONT ARGN name wrong)
    set(choice "(Environment(\"DETFUSE_PLANT\") == \"${name}\" ? ${wrong} : ${choice})")
  endwhile()
  file(READ ${file} text)
  string(REPLACE "${right}" "${choice}" planted "${text}")
  if(planted STREQUAL text)
    message(FATAL_ERROR "${file} no longer holds ${right}")
  endif()
  file(GENERATE OUTPUT ${generated}/${file} CONTENT "#include \"base/file.h\"\n${planted}")
  target_sources(detfuse_planted PRIVATE ${generated}/${file})
endfunction()
# A folded batch norm keeps its old weights, or the fold crashes.
plant(passes/fold_batch_norm.cc "Convert(scaled, type)"
  fold "Convert(filter.value, type)" crash "(std::abort(), scaled)")
# A vector may straddle two groups of channels.
plant(passes/analysis/schedule.cc "(channels / groups)" lanes "channels")
# Winograd takes a strided conv, and drops its stride.
plant(codegen/cpu/winograd.cc "conv.get(attr::kStrides)" stride "Ints(2, 1)")
# A merged pooler takes its first level's scale for every level.
plant(passes/pyramid.cc "branch->roi->get(attr::kScale)" pyramid "first.get(attr::kScale)")
# Each result of a table is one step too high.
plant(codegen/cpu/tables.cc [[Cast("trunc", entries, "i8")]] step [[Cast("trunc", entries + 1, "i8")]])
# An integer conv pads with the byte 0, and not with its zero point.
plant(codegen/cpu/byte_taps.cc [[code_.Typed(zero_, "i8", size)]] padding [[code_.Typed(0, "i8", size)]])
# Products of bytes are taken in pairs whose sum may saturate.
plant(codegen/cpu/integer_filter.cc INT16_MAX saturation INT32_MAX)
# The pass gives an integer conv the wrong zero point.
plant(passes/integer_convs.cc "zero.value_or(0)" zero "zero.value_or(0) + 1")
