# Nothing is compiled here. The package carries these sources, and builds them on first use against
# the PyTorch that it finds then.
if(SKBUILD)
  install(DIRECTORY ./ DESTINATION libexec/allfold/torch FILES_MATCHING PATTERN *.cpp PATTERN *.hpp)
endif()

file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/libexec/allfold)
file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR} ${PROJECT_BINARY_DIR}/libexec/allfold/torch SYMBOLIC)

# So that PyTorch and vLLM find their plug-ins in <build>/python, as they do in an installed wheel.
set(site ${PROJECT_BINARY_DIR}/python)
foreach(package _allfold_torch _allfold_vllm)
  file(CREATE_LINK ${PROJECT_SOURCE_DIR}/python/${package} ${site}/${package} SYMBOLIC)
endforeach()
set(metadata ${site}/allfold_build_tree-0.dist-info)
file(WRITE ${metadata}/METADATA "Metadata-Version: 2.1\nName: allfold-build-tree\nVersion: 0\n")
file(WRITE ${metadata}/entry_points.txt "[torch.backends]\nallfold = _allfold_torch:autoload\n"
                                        "[vllm.general_plugins]\nallfold = _allfold_vllm:register\n")
