allfold_layer(control USES base
  SOURCES board.cpp diagnosis.cpp election.cpp hub.cpp identity.cpp launcher.cpp ledger.cpp link.cpp
          liveness.cpp rendezvous.cpp seat.cpp session.cpp shared_memory.cpp
          spoke.cpp status.cpp wire.cpp)
