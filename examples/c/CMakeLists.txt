cmake_minimum_required(VERSION 3.22)
project(average LANGUAGES C)

find_package(allfold REQUIRED)

add_executable(average average.c)
target_link_libraries(average PRIVATE allfold::nccl)
