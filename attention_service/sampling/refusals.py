"""Says why a constraint cannot be enforced, in terms of what the user sent."""

import re

from moesplit.errors import UnenforceableConstraint

TOO_LARGE = "it is too large, or nested too deeply"
TOO_SLOW = "one token takes it too long"

_SCHEMA_FAILURE = "failed to compile JSON schema: "
# Its limits come with advice about its own settings, and about a grammar that the user never saw.
_LIMITS = re.compile(
    r"TooComplex|Too many items|Current row has|too many (expressions|states)|fuel exhausted"
    r"|too big \(limit|schema too large|lexer precomputation|intersection stack"
)
_TOO_COMPLEX = "it is too complex, or leaves too many ways to go on"
_SCHEMA_ADVICE = "; give it fewer optional properties and alternatives, or smaller bounds"
_REMEDIES = {
    "NoExtension": "no text can complete it",
    "oneOf constraints are not": "the cases of a oneOf may overlap; use anyOf",
}


def refusal_for(form: str, text: str, message: str) -> UnenforceableConstraint:
    """`message` is llguidance's."""
    is_beyond_limits = message in (TOO_LARGE, TOO_SLOW) or bool(_LIMITS.search(message))
    has_schema = "%json" in text  # as the gateway wraps an answer's or a tool's
    is_schema = form == "json_schema" or _SCHEMA_FAILURE in message
    is_schema |= has_schema and is_beyond_limits
    lines = message.splitlines()[: 1 if is_schema else 4]
    form = "json_schema" if is_schema else form
    reason = " ".join(line[:300].strip() for line in lines).removesuffix(" <non-verbose/>")
    reason = reason.partition(_SCHEMA_FAILURE)[2] or reason
    if _LIMITS.search(reason):
        reason = _TOO_COMPLEX + (_SCHEMA_ADVICE if is_schema else "")
    reason = next(
        (remedy for start, remedy in _REMEDIES.items() if reason.startswith(start)), reason
    )
    return UnenforceableConstraint(f"this {form} cannot be enforced: {reason}")
