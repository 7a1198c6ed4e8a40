# Fails if OBJECTS, the kernels built for SET, define code that another object might define too.
# The linker would keep either copy, and a CPU without SET could end up running this one.
execute_process(COMMAND ${NM} --defined-only --extern-only ${OBJECTS}
                OUTPUT_VARIABLE symbols COMMAND_ERROR_IS_FATAL ANY)
if(NOT symbols MATCHES "${SET}(7kernels|13reduce_float8)")
  message(FATAL_ERROR "${OBJECTS} have no kernels")
endif()
string(REGEX MATCHALL " [TW] [^\n]+" functions "${symbols}")
list(FILTER functions EXCLUDE REGEX "[0-9]${SET}|__clang_call_terminate")
if(functions)
  message(FATAL_ERROR "Defined outside the namespace ${SET}: ${functions}")
endif()
