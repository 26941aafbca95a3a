"""What people call the roles and metrics of the records."""

_METRICS = {"miou": "mIoU", "map": "mAP", "top1": "top-1 accuracy"}
_ROLES = {
    "teacher": "Teacher",
    "baseline": "Baseline",
    "student": "Student",
    "onnx": "ONNX",
    "int8": "ONNX int8",
}


def metric_name(metric: str) -> str:
    return _METRICS.get(metric, metric)


def role_name(role: str) -> str:
    return _ROLES.get(role, role)
