include(${CMAKE_CURRENT_LIST_DIR}/detfuse-targets.cmake)
include(${CMAKE_CURRENT_LIST_DIR}/detfuse-embed.cmake)
