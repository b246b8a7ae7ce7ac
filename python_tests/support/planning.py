"""The GPU that Naiad plans for, which under `NAIAD_PLAN_AS` is not the real one."""

from naiad._library import control


def is_hopper() -> bool:
    return control("doctor")["gpus"][0]["is_hopper"]


def multiprocessors_of(identity: str) -> int:
    """Of a name such as "NVIDIA H100, sm_90a, 132 SMs"."""
    return int(identity.split()[-2])


def all_multiprocessors() -> int:
    return multiprocessors_of(control("doctor")["gpus"][0]["name"])
