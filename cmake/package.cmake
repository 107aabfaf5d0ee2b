# What `cmake --install` and CPack hold. The tree can be moved, since its parts find each other by
# relative paths. The component `runtime` is all that a deployment of artifacts needs.
include(CMakePackageConfigHelpers)

install(TARGETS detfuse_standalone EXPORT detfuse DESTINATION lib COMPONENT runtime)
install(TARGETS detfuse_shared EXPORT detfuse DESTINATION lib)
install(TARGETS detfuse EXPORT detfuse DESTINATION bin)
install(TARGETS detfuse_sim DESTINATION lib)
if(TARGET detfuse_llvm)
  install(TARGETS detfuse_llvm DESTINATION lib)
endif()
install(DIRECTORY api/include/detfuse DESTINATION include)
install(FILES ${DLPACK_HEADER} DESTINATION include/detfuse/dlpack)
install(DIRECTORY docs examples DESTINATION share/doc/detfuse PATTERN __pycache__ EXCLUDE)
install(FILES README.md DESTINATION share/doc/detfuse)

set(config ${PROJECT_BINARY_DIR}/detfuse-config-version.cmake)
write_basic_package_version_file(${config} COMPATIBILITY AnyNewerVersion)
install(EXPORT detfuse NAMESPACE detfuse:: FILE detfuse-targets.cmake DESTINATION lib/cmake/detfuse)
install(FILES ${config} cmake/detfuse-config.cmake cmake/detfuse-embed.cmake
  DESTINATION lib/cmake/detfuse)
foreach(library detfuse detfuse_runtime)
  configure_file(cmake/detfuse.pc.in ${library}.pc @ONLY)
  install(FILES ${PROJECT_BINARY_DIR}/${library}.pc DESTINATION lib/pkgconfig)
endforeach()

if(PROJECT_IS_TOP_LEVEL)
  set(CPACK_GENERATOR TGZ DEB)
  set(CPACK_STRIP_FILES ON)
  set(CPACK_PACKAGE_CONTACT "The detfuse project")
  set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
  set(CPACK_DEBIAN_PACKAGE_DEPENDS "libabsl${absl_VERSION}, libstdc++6, libzstd1, zlib1g")
  include(CPack)
endif()
