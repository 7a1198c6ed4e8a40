allfold_layer(net USES control numeric plan
  SOURCES address.cpp backend.cpp connection.cpp dialer.cpp driver.cpp election.cpp engine.cpp
          guest.cpp job.cpp losses.cpp meeting.cpp news.cpp overlay.cpp rings.cpp set_up.cpp switchboard.cpp
          secret_check.cpp venue.cpp common_network.cpp devices.cpp head_search.cpp)

# Only the headers are needed here: the library is loaded when a communicator spans hosts.
option(ALLFOLD_UCX "Support ranks on several hosts, if UCX's headers are found" ON)
find_path(ALLFOLD_UCX_HEADERS ucp/api/ucp.h HINTS $ENV{CONDA_PREFIX}/include)
if(ALLFOLD_UCX AND ALLFOLD_UCX_HEADERS)
  target_sources(allfold_net PRIVATE inbound.cpp ucx.cpp ucx_library.cpp ucx_network.cpp
                                     ucx_worker.cpp)
  target_include_directories(allfold_net SYSTEM PRIVATE ${ALLFOLD_UCX_HEADERS})
else()
  message(STATUS "Building without UCX: all ranks must be on one host")
  target_sources(allfold_net PRIVATE ucx_absent.cpp)
endif()
