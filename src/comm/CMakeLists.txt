allfold_layer(comm USES cpu gpu multihost)
target_compile_definitions(allfold_comm PRIVATE ALLFOLD_VERSION="${PROJECT_VERSION}")
