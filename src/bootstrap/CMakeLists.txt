allfold_layer(bootstrap USES core)
# Gossip shares its message format.
target_include_directories(allfold_bootstrap PUBLIC ${PROJECT_BINARY_DIR}/layers/health)
