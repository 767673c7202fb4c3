"""Puts an attention service's device, and the check of its kernels, into words."""

from moesplit.v1 import inference_pb2 as pb


def describe_device(device: pb.DeviceStatus) -> list[str]:
    lines = [f"Attention runs on {device.backend}."]
    if device.plain_reason:
        lines.append(f"Slower: the plain ops replace all kernels, since {device.plain_reason}.")
    failed = [check for check in device.checks if check.problem]
    if device.checks:
        passed = len(device.checks) - len(failed)
        lines.append(f"{passed} of {len(device.checks)} checks passed at the start.")
    lines += [
        f"Slower: the plain path replaces {check.name}, which {check.problem}." for check in failed
    ]
    if device.eager_reason:
        lines.append(f"Slower: steps run without graphs ({device.eager_reason}).")
    return lines
