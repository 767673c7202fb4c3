"""Puts an attention service's device, and the check of its kernels, into words."""

from moesplit.sizes import show_size
from moesplit.v1 import inference_pb2 as pb


def describe_device(device: pb.DeviceStatus) -> list[str]:
    lines = [f"Attention runs on {device.backend}."]
    if device.plain_reason:
        lines.append(f"Slower: the plain ops replace all kernels, since {device.plain_reason}.")
    failed = [check for check in device.checks if check.problem]
    if device.checks:
        passed = len(device.checks) - len(failed)
        lines.append(f"{passed} of {len(device.checks)} checks passed at the start.")
    for check in failed:
        stand_in = "the nodes replace" if "experts" in check.name else "the plain path replaces"
        lines.append(f"Slower: {stand_in} {check.name}, which {check.problem}.")
    if device.eager_reason:
        lines.append(f"Slower: steps run without graphs ({device.eager_reason}).")
    return lines


def describe_device_experts(status: pb.GetStatusResponse) -> list[str]:
    experts = status.device_experts
    lines = []
    if experts.slots:
        choices = experts.hits + experts.misses
        hits = f"{experts.hits / choices:.1%} of {choices:,} choices hit" if choices else "unused"
        lines.append(
            f"The device caches {experts.slots:,} of {status.experts:,} experts in "
            f"{show_size(experts.cache_bytes)}: {hits}, with {experts.fills:,} fills "
            f"({show_size(experts.filled_bytes)})."
        )
    if experts.buffer_bytes:
        lines.append(f"Prompts have streamed {show_size(experts.streamed_bytes)} of experts to it.")
    if lines and experts.slots < status.experts:
        lines.append(
            f"Of the experts, {experts.pinned:.0%} are copied from local nodes' pinned memory, "
            f"{experts.shared - experts.pinned:.0%} from their other memory, and "
            f"{1 - experts.shared:.0%} from the file."
        )
    return lines
