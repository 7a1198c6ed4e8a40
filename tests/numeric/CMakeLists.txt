allfold_test(numeric_test contract_test.cpp division_test.cpp float_mode_test.cpp
             kernels_test.cpp norm_reference.cpp order_free_test.cpp partials_test.cpp
             reference.cpp rms_norm_test.cpp)
set_tests_properties(numeric_test PROPERTIES LABELS address)

foreach(set IN ITEMS avx2 avx512 avx512_bf16)
  if(TARGET allfold_numeric_${set})
    add_test(NAME numeric_${set}_symbols
             COMMAND ${CMAKE_COMMAND} -DNM=${CMAKE_NM} -DSET=${set}
                     "-DOBJECTS=$<TARGET_OBJECTS:allfold_numeric_${set}>"
                     -P ${CMAKE_CURRENT_SOURCE_DIR}/check_symbols.cmake)
  endif()
endforeach()
