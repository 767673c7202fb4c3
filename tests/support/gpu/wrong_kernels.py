"""Stand-ins for the Triton ops, right and wrong, for the check at the start to judge.

As a program, `wrong_kernels FAULT python -m moesplit ...` runs that command with one such fault.
"""

import sys
from dataclasses import replace

import torch

from attention_service.backends.start_check.fallback import kernel_ops
from attention_service.backends.torch.panels import PanelOps, plain_product
from attention_service.backends.triton.ops import TritonOps
from attention_service.ops import Routing


def _bf16(x):
    return x.bfloat16().float()


def _jittered(x, share):
    """The same each time, as a kernel's rounding is."""
    return x * (1 + share * (x * 1e4).sin())


def _own_copy(name):
    return lambda self, *args, **options: getattr(PanelOps, name)(self, *args, **options)


# The plain ops posing as kernels, since they are far quicker than the interpreter.
Exact = type("Exact", (PanelOps,), {name: _own_copy(name) for name in kernel_ops(TritonOps)})


class Rounding(Exact):
    """With a GPU's rounding."""

    def project(self, x, *matrices):
        return [self.project_heads(x, matrix) for matrix in matrices]

    def project_heads(self, x, stack):
        # The second rounding stands for that of the weights.
        return plain_product(_jittered(_bf16(x), 2**-9), stack)

    def attention(self, q, *rest, **options):
        return super().attention(replace(q, values=q.values.half().float()), *rest, **options)

    def choose_keys(self, q, *rest):
        return super().choose_keys(replace(q, values=_jittered(q.values, 2**-9)), *rest)

    def route(self, hidden, logits, *rest):
        return super().route(hidden, _jittered(logits, 2e-4), *rest)


def _in_products(change, applies=lambda x, matrix: matrix.type == "Q8_0"):
    def project(right, self, x, *matrices):
        pairs = zip(right(self, x, *matrices), matrices, strict=True)
        return [change(y) if len(x) and applies(x, matrix) else y for y, matrix in pairs]

    return "project", project


def _set_last(value):
    def change(y):
        y[-1, -1] = value
        return y

    return change


def _does_not_compile(right, self, *args):
    raise SyntaxError("at 3:4:\n    tl.nothing(x)\n    ^\nno such function")


def _forgets_old_pages(right, self, q, k, v, cache, scale, window, *rest, **options):
    return right(self, q, k, v, cache, scale, 64, *rest, **options)


def _writes_a_stray_slot(right, self, q, k, v, cache, *rest, **options):
    result = right(self, q, k, v, cache, *rest, **options)
    cache[1].data[5] = 0
    return result


def _writes_padding(right, self, *args, **options):
    step = self.step
    self.step = replace(step, slots=step.slots % (32 * self.limits.pages))
    result = right(self, *args, **options)
    self.step = step
    return result


def _takes_a_worse_expert(right, self, hidden, logits, *rest):
    best = logits.argmax(1, keepdim=True)
    hidden, routing = right(self, hidden, logits.scatter(1, best, -9.0), *rest)
    return hidden, Routing(routing.ids, right(self, hidden, logits, *rest)[1].weights)


def _takes_worse_keys(right, self, q, k, weights, *rest):
    return right(self, q, k, weights.abs(), *rest)


def _keeps_no_state(right, self, *args):
    matrices = args[-1].matrices
    before = matrices.clone()
    result = right(self, *args)
    matrices.copy_(before)
    return result


def _overwrites_its_input(right, self, x, *rest):
    result = right(self, x, *rest)
    x.zero_()
    return result


def _overwrites_weights(right, self, *args):
    self.matrices[-1].panels[0, 0, -1] = 77
    return right(self, *args)


def _spoils_the_device(right, self, *args):
    """As on CUDA, the launch returns, and every later call raises."""

    def fail(*_, **__):
        raise RuntimeError("CUDA error: an illegal memory access was encountered\nAdvice follows.")

    result = right(self, *args)
    torch.ones = fail
    return result


def _lacks_memory(right, self, *args):
    raise torch.OutOfMemoryError("CUDA out of memory")


# The op, and what runs in its place.
FAULTS = {
    "scaled": _in_products(lambda y: 1.05 * y),
    "nan": _in_products(_set_last(torch.nan)),
    "only-in-prompts": _in_products(lambda y: y.roll(1, 0), lambda x, m: len(x) > 64),
    "only-in-the-head": _in_products(torch.neg, lambda x, m: m.rows > 256),
    "wrong-shape": _in_products(lambda y: y[:, 1:]),
    "does-not-compile": ("add_norm", _does_not_compile),
    "forgets-old-pages": ("attention", _forgets_old_pages),
    "writes-a-stray-slot": ("attention", _writes_a_stray_slot),
    "writes-padding": ("attention", _writes_padding),
    "takes-a-worse-expert": ("route", _takes_a_worse_expert),
    "takes-worse-keys": ("choose_keys", _takes_worse_keys),
    "keeps-no-state": ("gated_delta", _keeps_no_state),
    "overwrites-its-input": ("add_norm", _overwrites_its_input),
    "overwrites-weights": ("route", _overwrites_weights),
    "spoils-the-device": ("route", _spoils_the_device),
    "lacks-memory": ("route", _lacks_memory),
}


def with_fault(fault, kind=Exact):
    op, wrong = FAULTS[fault]

    def method(self, *args, **options):
        return wrong(getattr(kind, op), self, *args, **options)

    return type("WrongOps", (kind,), {op: method})


if __name__ == "__main__":
    from attention_service.backends.triton import ops
    from moesplit.cli import main

    ops.TritonOps = with_fault(sys.argv[1], TritonOps)
    del sys.argv[1:5]
    sys.exit(main.main())
