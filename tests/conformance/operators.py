"""The library's operators, by the oracle's names."""

import allfold

OPS = {
    "sum": allfold.SUM,
    "prod": allfold.PROD,
    "min": allfold.MIN,
    "max": allfold.MAX,
    "avg": allfold.AVG,
    "bit_and": allfold.BAND,
    "bit_or": allfold.BOR,
    "bit_xor": allfold.BXOR,
}


def operator_of(comm, op, scalar):
    return comm.create_pre_mul_sum(scalar) if op == "premul_sum" else OPS[op]
