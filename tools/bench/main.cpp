#include "bench/entry.hpp"

int main(int argc, char** argv) { return allfold::bench::allfold_bench_main(argc, argv, nullptr); }
