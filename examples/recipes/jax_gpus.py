"""Data-parallel training in JAX, with XLA's collectives served by Allfold's libnccl.so.2.

    NCCL_DEBUG=VERSION allfold run --nccl -n 2 python examples/recipes/jax_gpus.py

Each process takes one GPU, or shares one if there are fewer GPUs than processes. The script has no
Allfold code, apart from reading its rank from the launcher's variables.
"""

import ctypes
import os
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

RANK, SIZE = int(os.environ["ALLFOLD_RANK"]), int(os.environ["ALLFOLD_SIZE"])
COORDINATOR = os.environ.get("JAX_COORDINATOR_ADDRESS", "127.0.0.1:29617")


def gpu_count() -> int:
    """JAX cannot be asked before it has been told which GPU to take."""
    driver, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        raise SystemExit("this example needs a GPU")
    return count.value


def loss_of(weights: Any, inputs: Any, targets: Any) -> Any:
    return jnp.mean((jnp.tanh(inputs @ weights[0]) @ weights[1] - targets) ** 2)


def step(weights: Any, inputs: Any, targets: Any) -> Any:
    gradients = jax.grad(loss_of)(weights, inputs, targets)
    return jax.tree.map(lambda weight, gradient: weight - 0.1 * gradient, weights, gradients)


def train(weights: Any, inputs: Any, targets: Any) -> Any:
    for _ in range(50):
        weights = jax.jit(step)(weights, inputs, targets)
    return weights


def distribute(values: Any, mesh: Mesh, spec: Any) -> Any:
    sharding = NamedSharding(mesh, spec)
    return jax.make_array_from_callback(values.shape, sharding, lambda index: values[index])


def check_training(mesh: Mesh) -> None:
    """With the batch sharded, XLA all-reduces the gradients. One GPU gets the same weights."""
    random = np.random.default_rng(0)
    inputs = random.normal(size=(64 * SIZE, 32)).astype(np.float32)
    targets = np.sin(inputs[:, :4])
    weights = [random.normal(0, 0.1, shape).astype(np.float32) for shape in [(32, 256), (256, 4)]]
    batch = [distribute(values, mesh, P("data")) for values in (inputs, targets)]
    trained = train([distribute(weight, mesh, P()) for weight in weights], *batch)
    trained = [np.asarray(weight.addressable_data(0)) for weight in trained]
    for ours, alone in zip(trained, train(weights, inputs, targets), strict=True):
        np.testing.assert_allclose(ours, alone, atol=1e-4)
    before, after = (float(loss_of(each, inputs, targets)) for each in (weights, trained))
    print(f"loss {before:.4f} to {after:.4f}, with the weights that one GPU gets")


def check_collectives(mesh: Mesh) -> None:
    def exchange(row: Any) -> Any:
        ring = [(rank, (rank + 1) % SIZE) for rank in range(SIZE)]
        return (
            jax.lax.all_gather(row, "data", tiled=True),
            jax.lax.psum_scatter(row, "data", scatter_dimension=1, tiled=True),
            jax.lax.all_to_all(row, "data", 1, 1, tiled=True),
            jax.lax.ppermute(row, "data", ring),
        )

    matrix = np.arange(SIZE * SIZE, dtype=np.float32).reshape(SIZE, SIZE)
    sharded = jax.shard_map(exchange, mesh=mesh, in_specs=P("data"), out_specs=P("data"))
    results = jax.jit(sharded)(distribute(matrix, mesh, P("data")))
    expected = matrix, matrix[:, RANK].sum(), matrix[:, RANK], matrix[RANK - 1]
    for result, values in zip(results, expected, strict=True):
        np.testing.assert_array_equal(np.squeeze(result.addressable_data(0)), values)
    print("all_gather, psum_scatter, all_to_all and ppermute are right")


def main() -> None:
    # Without this, the first process on a GPU takes three quarters of its memory.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax.config.update("jax_default_matmul_precision", "highest")
    jax.distributed.initialize(
        COORDINATOR,
        num_processes=SIZE,
        process_id=RANK,
        local_device_ids=[int(os.environ["ALLFOLD_LOCAL_RANK"]) % gpu_count()],
        cluster_detection_method="deactivate",
        coordinator_bind_address=COORDINATOR,
    )
    mesh = Mesh(np.array(jax.devices()), ("data",))
    check_training(mesh)
    check_collectives(mesh)


if __name__ == "__main__":
    main()
