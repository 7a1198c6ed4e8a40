allfold_layer(control USES base
  SOURCES board.cpp cuts.cpp descriptor_inbox.cpp diagnosis.cpp election.cpp hub.cpp identity.cpp launcher.cpp ledger.cpp link.cpp
          liveness.cpp quorum.cpp rendezvous.cpp seat.cpp session.cpp shared_memory.cpp shrink.cpp
          spoke.cpp status.cpp wire.cpp credentials.cpp key_file.cpp machine.cpp)
