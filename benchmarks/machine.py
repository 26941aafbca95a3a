"""Names the hardware that a benchmark ran on."""

import platform

import torch


def hardware(device: str = "cpu") -> str:
    if device == "cuda":
        return torch.cuda.get_device_name()
    name = torch.cpu.get_capabilities().get("cpu_name") if hasattr(torch.cpu, "get_capabilities") else None
    return f"{name or platform.machine()} CPU, {torch.get_num_threads()} thread(s)"
