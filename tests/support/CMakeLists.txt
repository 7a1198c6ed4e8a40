add_library(allfold_test_support STATIC exercises.cpp ranks.cpp)
target_include_directories(allfold_test_support PUBLIC ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(allfold_test_support PUBLIC allfold_internal GTest::gtest PRIVATE allfold_warnings)
