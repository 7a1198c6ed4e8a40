allfold_layer(host USES control numeric plan
  SOURCES arena.cpp backend.cpp copy.cpp engine.cpp executor.cpp fetching.cpp lending.cpp one_shot.cpp
          point_to_point.cpp scratch.cpp stager.cpp two_shot.cpp waiter.cpp worker.cpp)
