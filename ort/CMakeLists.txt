# The provider calls the compiler through the public interface, and the runtime for device memory.
add_library(detfuse_ort MODULE call.cc factory.cc fallback.cc gpu_memory.cc kernel.cc
  model_writer.cc provider.cc settings.cc)
set_source_files_properties(call.cc PROPERTIES COMPILE_OPTIONS -O3)  # It scans whole tensors.
set_target_properties(detfuse_ort PROPERTIES EXPORT_NAME ort)
target_include_directories(detfuse_ort SYSTEM PRIVATE ${DETFUSE_ORT_HEADERS})
target_link_libraries(detfuse_ort PRIVATE detfuse::detfuse detfuse_runtime)
target_link_options(detfuse_ort PRIVATE
  LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map,--gc-sections,--as-needed,-z,nodelete)
