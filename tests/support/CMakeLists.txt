add_library(allfold_test_support STATIC exercises.cpp internals.cpp ramp.cpp ranks.cpp)
set_source_files_properties(ramp.cpp PROPERTIES COMPILE_OPTIONS "-O2;-fno-sanitize=all;-fno-builtin")
target_include_directories(allfold_test_support PUBLIC ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(allfold_test_support PUBLIC allfold_internal GTest::gtest PRIVATE allfold_warnings)
