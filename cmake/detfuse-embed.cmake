# detfuse_embed(TARGET NAME name MODEL file ARCHS sm_80 avx2 [OPTIONS --precision fp16] [DEPENDS files])
#
# Compiles the model during the build, and gives TARGET the artifact: `name_bytes` and `name_size`,
# declared in `name.h`. DEPENDS lists files of weights, so that a change to one rebuilds it.
function(detfuse_embed target)
  cmake_parse_arguments(PARSE_ARGV 1 ARG "" "NAME;MODEL" "ARCHS;OPTIONS;DEPENDS")
  if(NOT ARG_NAME OR NOT ARG_MODEL OR NOT ARG_ARCHS OR ARG_UNPARSED_ARGUMENTS)
    message(FATAL_ERROR "usage: detfuse_embed(TARGET NAME name MODEL file ARCHS sm_NN|ISA...)")
  endif()
  cmake_path(ABSOLUTE_PATH ARG_MODEL)
  list(JOIN ARG_ARCHS , archs)
  set(folder ${CMAKE_CURRENT_BINARY_DIR}/${target}-${ARG_NAME})
  set(files ${folder}/${ARG_NAME}.c ${folder}/${ARG_NAME}.h)
  add_custom_command(OUTPUT ${files}
    COMMAND detfuse::command compile ${ARG_MODEL} --arch ${archs} --embed ${ARG_NAME} -o ${folder}
      ${ARG_OPTIONS}
    DEPENDS detfuse::command ${ARG_MODEL} ${ARG_DEPENDS} VERBATIM)
  if(NOT CMAKE_C_COMPILER_LOADED)
    set_source_files_properties(${folder}/${ARG_NAME}.c TARGET_DIRECTORY ${target} PROPERTIES LANGUAGE CXX)
  endif()
  target_sources(${target} PRIVATE ${files})
  target_include_directories(${target} PRIVATE ${folder})
endfunction()
