cmake_minimum_required(VERSION 3.22)
project(average LANGUAGES CXX)

find_package(allfold REQUIRED)

add_executable(average average.cpp)
target_link_libraries(average PRIVATE allfold::allfold)
