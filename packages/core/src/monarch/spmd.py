"""Run torch.distributed programs on a proc mesh, with the variables that torchrun would set."""

from monarch._core.spmd import SPMDActor, setup_torch_elastic_env, setup_torch_elastic_env_async

__all__ = ["SPMDActor", "setup_torch_elastic_env", "setup_torch_elastic_env_async"]
